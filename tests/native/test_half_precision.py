"""The conversions of csrc/cpu/memory.h, through kernels that do nothing else to their input."""

import pytest
import torch

from fastrl.ops.backends import cpu

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_every_bit_pattern_is_read_exactly(any_build, dtype):
    values, product = every_value(dtype)[None], torch.empty(1, 2**16)
    cpu.matmul(torch.ones(1, 1), values, None, product)
    assert_same(product, values.float())


def rounded(values, dtype):
    """The gradient at a token of probability 0 is the upstream one, in the dtype of the logits."""
    rows = len(values)
    logits, tokens = torch.full((1, 1, 1), -1e4, dtype=dtype).expand(1, rows, 1), torch.zeros(rows).long()
    grad = torch.empty(rows, dtype=dtype)
    cpu.logprobs_backward(logits, tokens, torch.zeros(rows), torch.zeros(rows, 2), values, None, grad, 1, 0)
    return grad


def test_every_value_and_the_midpoints_between_them_round_as_in_torch(any_build, dtype):
    values = every_value(dtype).double()
    values = values[values.isfinite()].unique()
    beyond = 2 * values[-1:] - values[-2:-1]  # halfway to this, a number rounds to infinity
    midpoints = ((torch.cat([-beyond, values]) + torch.cat([values, beyond])) / 2).float()
    neighbours = [midpoints.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    others = torch.tensor([torch.finfo(torch.float32).max, -1e10, 1e-30, torch.nan])
    floats = torch.cat([values.float(), midpoints, *neighbours, others])
    assert_same(rounded(floats, dtype), floats.to(dtype))
