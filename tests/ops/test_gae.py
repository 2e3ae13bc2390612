import math

import pytest
import torch
from oracles import FLAG_DTYPES, LAYOUTS, assert_rounds_to, call, conform, each_dtype, hidden_by

from fastrl import ops


def inputs(rows, steps, dtype=torch.float32):
    rewards, values = torch.randn(2, rows, steps).to(dtype)
    mask, dones = torch.rand(rows, steps) < 0.7, torch.rand(rows, steps) < 0.05
    return rewards, values, mask, dones, torch.randn(rows).to(dtype)


def check(target, rewards, values, mask=None, dones=None, bootstrap=None, gamma=0.99, lam=0.9):
    shared = {"gamma": gamma, "dones": dones, "bootstrap": bootstrap, "ulps": 16 + rewards.shape[1] ** 0.5}
    (plain,), _ = conform(target, ops.discounted_returns, rewards, mask, **shared)
    (advantages, returns), _ = conform(target, ops.gae, rewards, values, mask, lam=lam, **shared)
    return advantages, returns, plain


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65, 127, 257, 1025])
def test_odd_lengths(target, steps):
    rows = 3 if not target.emulated else 2 if steps < 100 else 1
    check(target, *inputs(rows, steps))


@pytest.mark.parametrize("rows", [1, 4, 5, 8, 9, 15, 16, 17, 33])
def test_odd_batch_sizes(target, rows):
    check(target, *inputs(rows, 5 if target.emulated else 37))


def test_many_short_rows(target):
    check(target, *inputs(35 if target.emulated else 70_001, 3))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
def test_empty_batches(target, shape):
    check(target, *inputs(*shape))


@pytest.mark.parametrize("given", range(8), ids="{:03b}".format)
def test_each_of_mask_dones_and_bootstrap_is_optional(target, given):
    rewards, values, *optional = inputs(2 if target.emulated else 19, 45)
    check(target, rewards, values, *(x if given >> bit & 1 else None for bit, x in enumerate(optional)))


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0), (0, 1), (0, 0), (0.01, 0.5), (0.999, 0.95)])
def test_discounts_at_their_limits(target, gamma, lam):
    rewards, values, mask, _, bootstrap = inputs(*((1, 70) if target.emulated else (3, 300)))
    check(target, rewards, values, mask, None, bootstrap, gamma, lam)


def test_a_final_reward_crosses_a_long_masked_stretch(target):
    steps = 1100 if target.emulated else 2100
    rewards, mask = torch.zeros(1, steps), torch.zeros(1, steps)
    rewards[0, -1] = mask[0, 0] = mask[0, -1] = 1
    assert call(target, ops.discounted_returns, rewards, mask, gamma=0.5)[0, 0] == 0.5


@each_dtype
def test_input_dtypes(target, dtype):
    check(target, *inputs(3, 37, dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_whole_number_rewards(target, dtype):
    rewards, values = torch.tensor([[0, 1, 1]], dtype=dtype), torch.tensor([[0.25, 0.5, 0.75]])
    advantages, _ = call(target, ops.gae, rewards, values, gamma=0.5, lam=1.0)
    assert advantages.tolist() == [[0.5, 1.0, 0.25]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout):
    check(target, *map(LAYOUTS[layout], inputs(3, 21)))


def test_expanded_inputs(target):
    check(target, *(x.expand(3, *x.shape[1:]) for x in inputs(1, 21)))


@pytest.mark.parametrize("dtype", FLAG_DTYPES, ids=str)
def test_masked_steps_give_zero_whatever_they_hold(target, dtype):
    rewards, values, mask, dones, bootstrap = inputs(3 if target.emulated else 18, 41)
    mask[0] = False
    outputs = check(target, *hidden_by(mask, rewards, values), mask.to(dtype), dones.to(dtype), bootstrap)
    assert all(x.isfinite().all() and not x[~mask].any() for x in outputs)


@pytest.mark.parametrize("flags", [[-1, 0, 2**32, 256], [0.5, -0.0, -3.0, 1e-20]], ids=["int", "float"])
def test_any_nonzero_flag_is_true(target, flags):
    flags, rewards = torch.tensor([flags * 5]), torch.ones(1, 20)
    assert call(target, ops.discounted_returns, rewards, flags)[0, :4].tolist() == [15, 0, 14, 13]
    assert call(target, ops.discounted_returns, rewards, dones=flags)[0].tolist() == [1, 2, 1, 1] * 5


def test_dones_at_masked_steps_are_ignored(target):
    mask = torch.tensor([[1, 0, 1]])
    returns = call(target, ops.discounted_returns, torch.ones(1, 3), mask, dones=1 - mask)
    assert returns.tolist() == [[2, 0, 1]]


def test_nan_stays_in_its_own_episode(target):
    rewards, values, _, _, bootstrap = inputs(2, 40)
    dones = torch.zeros(2, 40)
    dones[0, 17] = dones[1, -1] = 1
    rewards[0, 30] = bootstrap[1] = math.nan
    advantages, _, _ = check(target, rewards, values, None, dones, bootstrap)
    assert advantages.isnan().nonzero().tolist() == [[0, step] for step in range(18, 31)]


def test_results_carry_no_gradient(target):
    rewards, values = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    outputs = (*call(target, ops.gae, rewards, values), call(target, ops.discounted_returns, rewards))
    assert not any(x.requires_grad for x in outputs)


def one_row(target, rewards, values, gamma=0.9, lam=0.8, **rest):
    rest = {name: torch.tensor([value]) for name, value in rest.items()}
    rewards, values = torch.tensor([rewards]), torch.tensor([values])
    return [x[0] for x in call(target, ops.gae, rewards, values, gamma=gamma, lam=lam, **rest)]


def test_worked_examples(target):
    advantages, returns = one_row(target, [0, 0, 0, 0, 1], [0.5, 0.6, 9, 0.7, 0.8], mask=[1, 1, 0, 1, 1])
    assert_rounds_to(advantages, [0.1466, 0.1481, 0, 0.1640, 0.2])
    assert_rounds_to(returns, [0.6466, 0.7481, 0, 0.8640, 1])
    assert_rounds_to(one_row(target, [0, 0, 1], [0.5, 0.6, 0.8], lam=0.95)[0], [0.2888, 0.2910, 0.2])


def test_truncation_keeps_the_future_value_and_termination_drops_it(target):
    assert_rounds_to(one_row(target, [1, 1], [0.5, 0.5], bootstrap=2.0)[0], [2.606, 2.3])
    assert_rounds_to(one_row(target, [1, 1], [0.5, 0.5], bootstrap=2.0, dones=[0, 1])[0], [1.31, 0.5])
    padded = one_row(target, [1, 1, 7], [0.5, 0.5, 7], bootstrap=2.0, mask=[1, 1, 0])[0]
    assert_rounds_to(padded, [2.606, 2.3, 0])


@pytest.mark.parametrize(("future", "expected"), [(0, [1.31, 0.5]), (2, [2.606, 2.3])], ids=["ended", "cut"])
def test_an_episode_packed_behind_another_does_not_change_it(target, future, expected):
    advantages, _ = one_row(target, [1, 1 + 0.9 * future, 50, 60], [0.5, 0.5, 7, 8], dones=[0, 1, 0, 0])
    assert_rounds_to(advantages[:2], expected)


def test_observation_tokens_take_no_credit_and_no_discount(target):
    advantages, _ = one_row(target, [0, 0, 0, 1], [0.2, 9, 9, 0.4], mask=[1, 0, 0, 1])
    assert_rounds_to(advantages, [0.592, 0, 0, 0.6])
