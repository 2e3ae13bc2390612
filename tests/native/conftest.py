import os
import shutil

import pytest
from filelock import FileLock
from native import builds
from native.remote import RemoteKernels

from fastrl.ops.backends import cpu

# The driver's fixture, the instruction set, and what to add to the driver's environment.
OTHER_BUILDS = {
    "neon": ("neon_driver", "baseline", {}),
    "sanitized-baseline": ("sanitized_driver", "baseline", {}),
    "sanitized-avx2": ("sanitized_driver", "avx2", {}),
    "sanitized-avx512": ("sanitized_driver", "avx512", {}),
    "sanitized-avx512-plain": ("sanitized_driver", "avx512", {"NO_DOT_PRODUCTS": "1"}),
}
MODELLED = {
    "modelled-dot": ("sanitized_driver", "avx2", {"BFLOAT16": "dot"}),
    "modelled-tiles": ("sanitized_driver", "avx2", {"BFLOAT16": "tiles"}),
    "modelled-tiles-avx512": ("sanitized_driver", "avx512", {"BFLOAT16": "tiles"}),  # a Xeon's panel width
}


def build_or_skip(toolchain, name, temporary):
    """One build serves all of xdist's workers, whose own folders lie side by side."""
    base = temporary.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "driver").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if reason := builds.obstacle(toolchain, folder):
                pytest.skip(reason)
            builds.build(toolchain, folder)
    return [*toolchain.launcher, folder / "driver"]


@pytest.fixture(scope="session")
def neon_driver(tmp_path_factory):
    return build_or_skip(builds.NEON, "neon", tmp_path_factory)


@pytest.fixture(scope="session")
def sanitized_driver(tmp_path_factory):
    return build_or_skip(builds.SANITIZED, "sanitized", tmp_path_factory)


@pytest.fixture(scope="session")
def install(request):
    """install(name) is a context in which the CPU kernels are those of one of OTHER_BUILDS."""
    running = {}

    def installed(name, threads=3):
        driver, level, variables = (OTHER_BUILDS | MODELLED)[name]
        if name not in running:
            if level not in cpu.instruction_sets():
                pytest.skip(f"this CPU has no {level}")
            command = [*request.getfixturevalue(driver), level]
            running[name] = RemoteKernels(command, builds.environment() | variables)
        return running[name].installed(threads)

    yield installed
    for kernels in running.values():
        kernels.close()


@pytest.fixture(params=OTHER_BUILDS)
def other_build(request, install):
    with install(request.param) as kernels:
        yield kernels


@pytest.fixture(params=["baseline", "avx2", "avx512", *OTHER_BUILDS])
def any_build(request, install, monkeypatch):
    """Each level of the module itself, then each other build. All use three threads."""
    if request.param in OTHER_BUILDS:
        context = install(request.param)
    elif request.param in cpu.instruction_sets():
        context = cpu.using(request.param)
        monkeypatch.setattr(cpu, "threads", lambda: 3)
    else:
        pytest.skip(f"this CPU has no {request.param}")
    with context:
        yield cpu.active
