"""The kernels' own source, launch code and bindings run on the host under the conformance suite."""

import shutil
from pathlib import Path

import pytest
from cuda_host import host_build

SUITE = [
    "tests/ops",
    "tests/paged",
    "tests/engine/test_gpu_runner.py",
    "tests/models/test_ends.py",
    "tests/cuda_host/test_kernel_paths.py",
]
ORDERS = ["forward", "reverse"]
EXPECTED = [
    "logprobs",
    "linear_logprobs",
    "gae",
    "ppo_loss",
    "value_loss",
    "sample",
    "append_kv",
    "paged_attention",
    "kernel_paths",
    "gpu_runner",
    "self_check",
]

# Kernel, its text, what replaces that, the tests that must notice, and how.
FAULTS = {
    "index": (
        "value_loss.cu",
        "step < a.length",
        "step <= a.length",
        "tests/ops/test_value_loss.py",
        "heap-buffer-overflow",
    ),
    "barrier": (
        "gae.cu",
        "of_warp[warp_id()] = value;\n  __syncthreads();\n  value = lane_id() <",
        "of_warp[warp_id()] = value;\n  value = lane_id() <",
        "tests/ops/test_gae.py",
        "FAILED tests/ops/test_gae.py",  # a wrong value, where the others end the process
    ),
    "divergence": (
        "value_loss.cu",
        "totals = block_reduce",
        "if (threadIdx.x < a.length) totals = block_reduce",
        "tests/ops/test_value_loss.py",
        "threads diverged",
    ),
}


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    pytest.importorskip("pybind11")
    if reason := host_build.obstacle():
        pytest.skip(reason)
    return host_build.build(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def outcomes(module):
    runs = host_build.in_parallel(lambda order: host_build.run_suite(module, order, *SUITE), ORDERS)
    return dict(zip(ORDERS, runs, strict=True))


@pytest.mark.parametrize("order", ORDERS)
def test_the_conformance_suite_passes(outcomes, order):
    outcome = outcomes[order]
    assert outcome.status == 0, outcome.output
    for name in EXPECTED:
        assert any(f".test_{name}::" in test for test in outcome.passed), f"nothing in test_{name}.py ran"
    assert len(outcome.skipped) < len(outcome.passed) / 50, outcome.skipped


@pytest.fixture(scope="module")
def outcomes_with_faults(module, tmp_path_factory):
    folders = {fault: tmp_path_factory.mktemp(fault) for fault in FAULTS}

    def plant_and_run(fault):
        kernel, text, replacement, tests, _ = FAULTS[fault]
        folder = folders[fault]
        csrc = Path(shutil.copytree(host_build.CSRC, folder / "csrc"))
        files = [x for x in (csrc / "cuda" / kernel, *csrc.glob("cuda/*.cuh")) if text in x.read_text()]
        assert files, f"the text to replace is no longer in {kernel} or a header"
        files[0].write_text(files[0].read_text().replace(text, replacement))
        for built in module.parent.glob("*.o"):
            shutil.copy(built, folder)
        host_build.compile_kernel(csrc / "cuda" / kernel, folder)
        return host_build.run_suite(host_build.link(folder), "reverse", "-x", tests)

    return dict(zip(FAULTS, host_build.in_parallel(plant_and_run, FAULTS), strict=True))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(outcomes_with_faults, fault):
    outcome = outcomes_with_faults[fault]
    assert outcome.status != 0
    assert FAULTS[fault][-1] in outcome.output, outcome.output
