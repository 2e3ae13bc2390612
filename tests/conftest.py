import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

from fastrl.ops import backends

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is imported

if importlib.util.find_spec("hypothesis"):  # a bare GPU machine has none
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quick")

CPU_LEVELS = ["baseline", "avx2", "avx512"]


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
