import math

import pytest
import torch
from oracles import FLAG_DTYPES, LAYOUTS, assert_rounds_to, call, conform, each_dtype, hidden_by

from fastrl import ops


def inputs(rows, steps, dtype=torch.float32):
    values = torch.randn(rows, steps)
    floats = (values, values + 0.3 * torch.randn(rows, steps), torch.randn(rows, steps))
    return *(x.to(dtype) for x in floats), torch.rand(rows, steps) < 0.7


def check(target, values, *rest, **options):
    return conform(target, ops.value_loss, values.requires_grad_(), *rest, **options, grad_floor=1e-6)


@pytest.mark.parametrize("steps", [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 65, 255, 257, 1025, 4099])
def test_odd_lengths(target, steps):
    tensors = inputs(3, steps)
    check(target, *tensors)
    check(target, *tensors[:3])


def test_many_short_rows(target):
    check(target, *inputs(19 if target.emulated else 70_001, 2))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
def test_empty_batches(target, shape):
    assert not any(check(target, *inputs(*shape))[0])


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0.0},
        {"clip": 0.5},
        {"clip": math.inf},
        {"reduction": "sequence_mean"},
        {"reduction": "sequence_sum"},
        {"reduction": "constant", "max_length": 64},
        {"normalizer": 17.0},
    ],
    ids=str,
)
def test_options(target, options):
    check(target, *inputs(4, 37), **options)


@each_dtype
def test_input_dtypes(target, dtype):
    check(target, *inputs(3, 37, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout):
    check(target, *map(LAYOUTS[layout], inputs(3, 21)))


@pytest.mark.parametrize("dtype", FLAG_DTYPES, ids=str)
def test_masked_tokens_reach_nothing_whatever_they_hold(target, dtype):
    *floats, mask = inputs(3, 41)
    mask[0] = False
    outputs, (grad,) = check(target, *hidden_by(mask, *floats), mask.to(dtype))
    assert all(x.isfinite().all() for x in (*outputs, grad))
    assert not grad[~mask].any()


@pytest.mark.parametrize("which", [0, 2], ids=["values", "returns"])
def test_nan_at_an_unmasked_token_shows_in_the_loss(target, which):
    floats = inputs(2, 21)[:3]
    floats[which][1, 2] = math.nan
    assert call(target, ops.value_loss, *floats).loss.isnan()


def test_values_inside_the_range_never_count_as_clipped(target):
    # old + clamp(values - old) does not always round back to `values`.
    values, old_values, returns = 0.1 * torch.rand(3, 2, 200)
    (_, clip_fraction), (grad,) = check(target, values, old_values, returns)
    assert clip_fraction == 0
    assert grad.all()


@pytest.mark.parametrize(("goal", "loss", "grad", "clipped"), [(1.0, 0.045, 0, 1), (0.0, 0.405, 0.9, 0)])
def test_worked_clipping(target, goal, loss, grad, clipped):
    values = torch.tensor([[0.9]], requires_grad=True)
    result = call(target, ops.value_loss, values, torch.tensor([[0.5]]), torch.tensor([[goal]]))
    assert_rounds_to(torch.stack(result), [loss, clipped])
    assert_rounds_to(torch.autograd.grad(result.loss, values)[0], [[grad]])
