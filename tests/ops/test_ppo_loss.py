import math

import pytest
import torch
from oracles import FLAG_DTYPES, LAYOUTS, assert_close, assert_rounds_to, call, conform, each_dtype, hidden_by

from fastrl import ops

each_ratio = pytest.mark.parametrize("ratio", ["token", "sequence"])
EVERY_TERM = {"clip": 0.1, "clip_high": 0.28, "dual_clip": 1.5, "kl_coef": 0.3}


def inputs(rows, steps, dtype=torch.float32):
    logp = -3 * torch.rand(rows, steps)
    floats = {
        "logp": logp,
        "old_logp": logp + 0.4 * torch.randn(rows, steps) + 0.3 * torch.randn(rows, 1),
        "advantages": torch.randn(rows, steps),
        "ref_logp": logp + 0.5 * torch.randn(rows, steps),
        "weights": 2 * torch.rand(rows, steps),
    }
    return {name: x.to(dtype) for name, x in floats.items()} | {"mask": torch.rand(rows, steps) < 0.7}


def check(target, given, **options):
    given["logp"].requires_grad_()
    outputs, (grad,) = conform(target, ops.ppo_loss, **given, **options, grad_floor=1e-6)
    return ops.PolicyLoss(*outputs), grad


@each_ratio
@pytest.mark.parametrize("steps", [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 65, 255, 257, 1025, 4099])
def test_odd_lengths(target, steps, ratio):
    check(target, inputs(3, steps), ratio=ratio, **EVERY_TERM)


def test_many_short_rows(target):
    check(target, inputs(19 if target.emulated else 70_001, 2), **EVERY_TERM)


@each_ratio
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
def test_empty_batches(target, shape, ratio):
    result, _ = check(target, inputs(*shape), ratio=ratio, **EVERY_TERM)
    assert not any(result)


@each_ratio
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip": 0.0},
        {"clip": 3e-4, "clip_high": 4e-4},
        {"clip": 1.5},
        {"clip": math.inf},
        {"clip_high": math.inf},
        {"dual_clip": 1.3},
        {"dual_clip": 1.1, "clip_high": 0.5},
        {"kl_estimator": "k2"},  # measured, but not in the loss
        *({"kl_coef": 0.7, "kl_estimator": name} for name in ("k1", "k2", "k3")),
        {"reduction": "sequence_mean"},
        {"reduction": "sequence_sum"},
        {"reduction": "constant", "max_length": 64},
        {"normalizer": 17.0},
    ],
    ids=str,
)
def test_options(target, options, ratio):
    check(target, inputs(4, 37), ratio=ratio, **options)


@each_ratio
@pytest.mark.parametrize(
    "absent", [["mask"], ["ref_logp"], ["weights"], ["mask", "ref_logp", "weights"]], ids=str
)
def test_optional_inputs(target, absent, ratio):
    check(target, inputs(3, 37) | dict.fromkeys(absent), ratio=ratio)


@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
@pytest.mark.parametrize("names", [["advantages"], ["weights"], ["advantages", "weights"]], ids=str)
@pytest.mark.parametrize("steps", [4, 37])  # a square batch could confuse rows with steps
def test_one_advantage_or_weight_per_row(target, steps, names, shape):
    given, per_row = inputs(4, steps), {name: torch.randn(shape) for name in names}
    result, _ = check(target, given | per_row, **EVERY_TERM)
    spread = {name: x.view(4, 1).expand(4, steps) for name, x in per_row.items()}
    assert_close(result.loss, check(target, given | spread, **EVERY_TERM)[0].loss)


@each_dtype
@each_ratio
def test_input_dtypes(target, dtype, ratio):
    check(target, inputs(3, 37, dtype), ratio=ratio, **EVERY_TERM)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout):
    check(target, {name: LAYOUTS[layout](x) for name, x in inputs(3, 21).items()}, **EVERY_TERM)


@each_ratio
@pytest.mark.parametrize("dtype", FLAG_DTYPES, ids=str)
def test_masked_tokens_reach_nothing_whatever_they_hold(target, dtype, ratio):
    given = inputs(3, 41)
    mask = given.pop("mask")
    mask[0] = False
    given = dict(zip(given, hidden_by(mask, *given.values()), strict=True))
    result, grad = check(target, given | {"mask": mask.to(dtype)}, ratio=ratio, **EVERY_TERM)
    assert all(x.isfinite().all() for x in (*result, grad))
    assert not grad[~mask].any()


def test_a_nan_advantage_of_an_empty_row_reaches_nothing(target):
    given = inputs(2, 9) | {"advantages": torch.tensor([math.nan, 1.0])}
    given["mask"][0] = False
    result, grad = check(target, given)
    assert all(x.isfinite().all() for x in (*result, grad))


@pytest.mark.parametrize("flags", [[-1, 0, 2**32, 256], [0.5, -0.0, -3.0, 1e-20]], ids=["int", "float"])
def test_a_mask_selects_and_does_not_weigh(target, flags):
    _, grad = check(target, inputs(1, 20) | {"mask": torch.tensor([flags * 5])}, kl_coef=1.0)
    assert (grad[0] != 0).tolist() == [True, False, True, True] * 5


@each_ratio
@pytest.mark.parametrize("name", ["logp", "old_logp", "advantages", "ref_logp", "weights"])
def test_nan_at_an_unmasked_token_shows_in_the_loss(target, name, ratio):
    given = inputs(2, 21) | {"mask": None}
    given[name][1, 2] = math.nan
    assert call(target, ops.ppo_loss, **given, ratio=ratio, **EVERY_TERM).loss.isnan()


@each_ratio
@pytest.mark.parametrize("gap", [-200.0, -25.0, 25.0, 200.0])
def test_extreme_ratios_are_clamped_and_give_no_gradient(target, gap, ratio):
    given = inputs(2, 9)
    given["old_logp"] = given["ref_logp"] = given["logp"] - gap
    result, grad = check(target, given, ratio=ratio, kl_coef=0.1)
    assert result.loss.isfinite()
    assert not grad.any()


def test_k3_keeps_its_precision_near_zero(target):
    logp = torch.full((1, 20), -1.0)
    result = call(target, ops.ppo_loss, logp, logp, torch.zeros(1), ref_logp=logp - 2**-10)
    assert result.ref_kl.item() == pytest.approx(math.expm1(-(2**-10)) + 2**-10, rel=2e-3)


@each_ratio
@pytest.mark.parametrize("clip", [0.2, 0.0])
def test_on_policy_the_gradient_is_minus_the_advantage(target, clip, ratio):
    logp, advantages = torch.randn(2, 19, requires_grad=True), torch.randn(2, 19, requires_grad=True)
    result = call(target, ops.ppo_loss, logp, logp, advantages, clip=clip, ratio=ratio, normalizer=1)
    result.loss.backward()
    assert_close(logp.grad, -advantages, ulps=2)
    assert advantages.grad is None
    assert result.clip_fraction == result.approx_kl == 0


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "grad", "clipped", "dual_clipped"),
    [
        (1.5, 1, -1.2, 0, 1, 0),
        (0.5, 1, -0.5, -0.5, 0, 0),
        (0.5, -1, 0.8, 0, 1, 0),
        (1.5, -1, 1.5, 1.5, 0, 0),
        (5.0, -1, 3.0, 0, 0, 1),
        (5.0, 0, 0.0, 0, 0, 0),
    ],
)
def test_worked_clipping(target, ratio, advantage, loss, grad, clipped, dual_clipped):
    logp = torch.tensor([[math.log(ratio)]], requires_grad=True)
    result = call(target, ops.ppo_loss, logp, torch.zeros(1, 1), torch.tensor([advantage]), dual_clip=3)
    assert_rounds_to(torch.stack(result), [loss, clipped, -math.log(ratio), dual_clipped, 0])
    assert_rounds_to(torch.autograd.grad(result.loss, logp)[0], [[grad]])


@pytest.mark.parametrize(
    ("name", "kl", "grad"), [("k1", 0.6931, 1), ("k2", 0.2402, 0.6931), ("k3", 0.1931, 0.5)]
)
def test_worked_kl_estimators(target, name, kl, grad):
    logp, zero = torch.tensor([[math.log(2)]], requires_grad=True), torch.zeros(1, 1)
    result = call(
        target, ops.ppo_loss, logp, logp, zero, ref_logp=zero, kl_coef=1, kl_estimator=name, weights=zero
    )
    assert_rounds_to(torch.stack([result.loss, result.ref_kl]), [kl, kl])
    assert_rounds_to(torch.autograd.grad(result.loss, logp)[0], [[grad]])


def test_worked_sequence_ratio(target):
    logp = torch.tensor([[0.1, -0.2, 0.2]])
    result = call(target, ops.ppo_loss, logp, torch.zeros(1, 3), torch.ones(1), ratio="sequence")
    assert_rounds_to(result.loss, -1.0339)
