"""MTPO's advantages against its formulas, its objective and its equilibrium, in float64."""

import itertools
import random
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch

from fastrl.algorithms import ALGORITHMS
from fastrl.algorithms.experience import Experience
from fastrl.types import Trajectory, Turn

ALPHA = 0.1


def estimate(lengths, preferences, log_ratios, values, lam):
    """`lengths`: of each conversation's turns. The others are by conversation, or by it and by token."""
    trajectories = []
    for turns, p in zip(lengths, preferences, strict=True):
        spans = list(itertools.pairwise(itertools.accumulate(turns, initial=1)))
        paid = [Turn(*span, p if span == spans[-1] else None) for span in spans]
        trajectories.append(Trajectory([5] * spans[-1][1], paid, [0.0] * sum(turns), 0))
    batch = Experience.of(trajectories, 4, lam=lam)
    width = batch.mask.shape[1]
    penalties, values = (x[:, :width].float() * batch.mask for x in (ALPHA * log_ratios, values))
    return ALGORITHMS["mtpo"].advantages(replace(batch, penalties=penalties, values=values))


@pytest.mark.parametrize("seed", range(5))
def test_each_turn_is_charged_for_later_kl_in_its_advantage_and_for_its_own_once(seed):
    draws, lam = random.Random(seed), 0.8
    lengths = [[draws.randint(1, 4) for _ in range(draws.randint(1, 4))] for _ in range(7)]
    preferences = [*(draws.random() for _ in range(6)), None]
    log_ratios, values = torch.randn(2, 7, 16, generator=torch.Generator().manual_seed(seed)).double()
    turns = []  # conversation, first token, log-ratios, advantage, return
    for row in range(6):
        gae, following, reward = 0.0, 0.0, preferences[row]
        for start, end in reversed(list(itertools.pairwise(itertools.accumulate(lengths[row], initial=0)))):
            own, value = log_ratios[row, start:end].tolist(), values[row, start].item()
            advantage = reward + following - value + lam * gae
            gae, following, reward = advantage - ALPHA * sum(own), value, 0.0
            turns.append((row, start, own, advantage, gae + value))
    mean, spread = fmean(turn[3] for turn in turns), stdev(turn[3] for turn in turns)

    result = estimate(lengths, preferences, log_ratios, values, lam)
    assert result.valued.sum() == len(turns)
    assert not result.advantages[6].any()
    for row, start, own, advantage, target in turns:
        expected = [(advantage - mean - ALPHA * sum(own[i:])) / spread for i in range(len(own))]
        assert result.advantages[row, start : start + len(own)].tolist() == pytest.approx(expected, abs=1e-4)
        assert result.returns[row, start].item() == pytest.approx(target, abs=1e-5)


def test_the_expected_update_is_the_gradient_of_the_regularised_preference():
    """Over all 16 conversations of two turns, each of two binary tokens, with a critic that is wrong."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.tensor(list(itertools.product([0, 1], repeat=4)))
    states = torch.tensor([[2**t + (c >> (4 - t)) for t in range(4)] for c in range(16)])
    logits, reference = 2 * torch.randn(2, 16, 2, generator=generator).double()
    logp = logits.requires_grad_().log_softmax(1)[states, tokens]
    log_ratios, chances = logp - reference.log_softmax(1)[states, tokens], logp.sum(1).exp()
    skew = torch.randn(16, 16, generator=generator).double()
    against_itself = (skew - skew.T).sigmoid() @ chances.detach()
    objective = chances @ (against_itself - ALPHA * log_ratios.sum(1))

    values = torch.randn(16, generator=generator)[states]
    result = estimate([[2, 2]] * 16, against_itself.tolist(), log_ratios.detach(), values, lam=1.0)
    surrogate = chances.detach() @ (result.advantages * logp).sum(1)
    exact, ours = (torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (objective, surrogate))
    torch.testing.assert_close(ours / ours.norm(), exact / exact.norm(), atol=1e-5, rtol=0)


def test_self_play_reaches_the_equilibrium_of_a_cyclic_game():
    game = torch.tensor([[0.5, 0.9, 0.2], [0.1, 0.5, 0.7], [0.8, 0.3, 0.5]], dtype=torch.float64)
    logits = torch.zeros(3, dtype=torch.float64)
    for _ in range(300):
        policy = logits.softmax(0)
        shares = game @ policy
        result = estimate([[1]] * 3, shares.tolist(), (3 * policy).log()[:, None], torch.zeros(3, 1), 1.0)
        logits += shares.std() * result.advantages[:, 0]  # a natural-gradient step, of a steady size
    assert policy.tolist() == pytest.approx([0.2744, 0.2792, 0.4464], abs=2e-4)
