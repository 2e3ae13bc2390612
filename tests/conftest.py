import gc
import importlib.util
import os
import random
import sys
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch

from fastrl.ops import backends

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is imported

if importlib.util.find_spec("hypothesis"):  # a bare GPU machine has none
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quick")

CPU_LEVELS = ["baseline", "avx2", "avx512"]
EMULATED_CASES = 6


def pytest_collection_modifyitems(config, items):
    """Emulated GPU kernels are slow, so they get a fixed sample of each grid of numbers."""
    if torch.cuda.is_available() or os.environ.get("FASTRL_WHOLE_GRIDS"):
        return
    grids = defaultdict(list)
    for item in items:
        values = getattr(getattr(item, "callspec", None), "params", {})
        if values.get("target") in ("triton", "cuda"):  # a string names a kernel or an option, and each stays
            names = [value for value in values.values() if isinstance(value, str)]
            grids[item.path, item.originalname, *names].append(item)
    dropped = {
        item for grid in grids.values() for item in random.Random(0).sample(grid, len(grid))[EMULATED_CASES:]
    }
    config.hook.pytest_deselected(items=[*dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or every collection, such as the one that ends a TRL run, walks all modules and tests


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


class Target(NamedTuple):
    """A backend under test: pass `name` as `backend=`, with tensors on `device`."""

    name: str
    device: str

    @property
    def emulated(self):
        return self.name in ("cuda", "triton") and self.device == "cpu"


def cpu_level_or_skip(level):
    from fastrl.ops.backends import cpu

    if level not in cpu.instruction_sets():
        pytest.skip(f"this CPU has no {level}")
    return cpu.using(level)


@pytest.fixture(params=CPU_LEVELS)
def cpu_level(request):
    with cpu_level_or_skip(request.param):
        yield request.param


@pytest.fixture(params=["reference", *(f"cpu-{level}" for level in CPU_LEVELS), "triton", "cuda"])
def target(request):
    name, _, level = request.param.partition("-")
    if name == "cpu":
        with cpu_level_or_skip(level):
            yield Target(name, "cpu")
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "reference" and (reason := backends.obstacle(name, device)):
        pytest.skip(reason)
    yield Target(name, device)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_modules(tmp_path_factory):
    """Loading a user's file puts its folder on the path, where it would shadow a later test's file."""
    before = {*sys.path}
    yield
    base = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [folder for folder in sys.path if folder in before or not str(folder).startswith(base)]
