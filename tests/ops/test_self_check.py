"""A right kernel must pass the check before its first use, or users would be sent to the fallback."""

import pytest
import torch

from fastrl.ops import backends
from fastrl.ops.self_check import PROBLEMS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", PROBLEMS)
def test_every_kernel_passes_its_self_check(target, op, dtype):
    lacks = {
        "cpu": ("append_kv", "paged_attention", *backends.STEP_OPS),
        "cuda": backends.TRITON_OPS,
    }
    if op in lacks.get(target.name, ()):
        pytest.skip(f"{target.name} has no {op} kernel")
    assert backends.self_check(op, target.name, torch.device(target.device), dtype) is None


@pytest.mark.parametrize("target", ["triton"], indirect=True)
@pytest.mark.parametrize("op", ["tree_attention", "layer", "append_kv", "paged_attention"])
def test_the_check_takes_a_models_own_heads(target, op):
    assert (
        backends.self_check(op, target.name, torch.device(target.device), torch.bfloat16, (6, 2, 24)) is None
    )
