"""The ops' own tests, which hold them to float64, run again on NEON and under the sanitizers."""

import importlib
import inspect
from types import SimpleNamespace

import pytest

# These spread a tensor over gigabytes, all of which would go through the pipe.
LEFT_OUT = {"test_offsets_past_32_bits"}


# The plain AVX-512 build differs only in the engine.
@pytest.fixture(params=["neon", "sanitized-baseline", "sanitized-avx2", "sanitized-avx512"])
def target(request, install):
    with install(request.param):
        yield SimpleNamespace(name="cpu", device="cpu", emulated=True)


def suite(op):
    tests = {
        name: staticmethod(test)
        for name, test in vars(importlib.import_module(f"ops.test_{op}")).items()
        if name.startswith("test_")
        and name not in LEFT_OUT
        and "target" in inspect.signature(test).parameters
    }
    assert tests
    return type(op, (), tests)


TestLogprobs = suite("logprobs")
TestLinearLogprobs = suite("linear_logprobs")
TestGae = suite("gae")
TestPpoLoss = suite("ppo_loss")
TestValueLoss = suite("value_loss")
TestSample = suite("sample")
TestBlocks = suite("blocks")
