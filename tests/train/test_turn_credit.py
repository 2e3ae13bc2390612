"""The multi-turn algorithms, against plain loops in float64."""

import copy
import math
import random
from dataclasses import replace
from statistics import fmean, pstdev, stdev

import pytest
import tiny
import torch
from torch.nn import functional
from train.updates import make_update

from fastrl.algorithms import ALGORITHMS
from fastrl.algorithms.experience import Experience
from fastrl.algorithms.turn_ppo import turn_gae
from fastrl.types import Trajectory, Turn

GAMMA, LAM, BETA, VALUE_COEF, MAX_TOKENS = 0.9, 0.8, 0.2, 0.7, 4


def paying(*rewards):
    """One token a turn, with an observation before each."""
    turns = [Turn(2 * k + 1, 2 * k + 2, reward) for k, reward in enumerate(rewards)]
    return Trajectory([5] * 2 * len(turns), turns, [0.0] * len(turns), 0)


def test_rebn_on_the_worked_example():
    batch = Experience.of([paying(0, 0, 1), paying(1), paying(0, 0), paying(None)], 1, gamma=0.9)
    expected = [0.4337, 0.6373, 0.8635, 0.8635, -1.3990, -1.3990]
    assert ALGORITHMS["rebn"].advantages(batch)[batch.mask].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("after", "expected"), [(2.0, [2.606, 2.3]), (0.0, [1.31, 0.5])])
def test_turn_gae_bootstraps_only_if_truncated(after, expected):
    batch = Experience.of([paying(1, 1)], 1, gamma=0.9, lam=0.8)
    batch = replace(batch, values=torch.full((1, 2), 0.5), bootstrap=torch.tensor([after]))
    assert turn_gae(batch)[0][0].tolist() == pytest.approx(expected, abs=1e-5)


def random_episode(rng, group):
    ids, turns, branches = [], [], []

    def words(most):
        return [rng.randrange(3, tiny.VOCAB) for _ in range(rng.randint(1, most))]

    for turn in range(rng.randint(1, 4)):
        if turn and rng.random() < 0.3:
            branches.append(len(ids))
        ids += words(5) if turn else [7, 8, 9 + group]
        action = words(MAX_TOKENS)
        turns.append(Turn(len(ids), len(ids) + len(action), rng.choice([0.0, 1.0, -0.5])))
        ids += action
    if not (terminated := rng.random() < 0.5):
        branches += [len(ids)] * (rng.random() < 0.4)
        ids += words(4)
    return Trajectory(ids, turns, [], group, terminated, {}, branches)


def read(model, head, episode):
    """The log-prob and the value of each action, and the value of the last state, from transformers."""
    logp, values = [], []
    for ids, actions in episode.sequences():
        output = model(input_ids=torch.tensor([ids]), output_hidden_states=True)
        hidden = output.hidden_states[-1][0]
        value = functional.rms_norm(hidden, hidden.shape[1:]) @ head[0] + head[1]
        logp += [output.logits[0, i - 1].log_softmax(0)[ids[i]] for i in actions]
        values += [value[i - 1] for i in actions]
    return torch.stack(logp), torch.stack(values), 0.0 if episode.terminated else value[-1].item()


def gae(rewards, values, after, lam):
    advantages, carry = [], 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        carry = reward + GAMMA * after - value + GAMMA * lam * carry
        advantages, after = [carry, *advantages], value
    return advantages


def naive_loss(name, model, head, reference, episodes):
    steps = []  # (log-prob, advantage, value, return) of each token or turn
    for episode in episodes:
        logp, values, after = read(model, head, episode)
        kl = (logp - read(reference, head, episode)[0]).tolist()
        spans, rewards, start = [], [], 0
        for turn in episode.turns:
            end = start + turn.end - turn.start
            parts = [(i, i + 1) for i in range(start, end)] if name == "ppo" else [(start, end)]
            spans, rewards, start = spans + parts, [*rewards, *[0.0] * (len(parts) - 1), turn.reward], end
        if "ppo" in name:
            rewards = [reward - BETA * sum(kl[a:b]) for reward, (a, b) in zip(rewards, spans, strict=True)]
            advantages = gae(rewards, [values[a].item() for a, _ in spans], after, LAM)
        else:
            advantages = gae(rewards, [0.0] * len(rewards), 0.0, 1.0)
        for (a, b), advantage in zip(spans, advantages, strict=True):
            steps.append((logp[a:b].sum(), advantage, values[a], advantage + values[a].item()))
    all_advantages = [step[1] for step in steps]
    mean, std = fmean(all_advantages), (pstdev if name == "rebn" else stdev)(all_advantages)
    if name == "reinforce":
        mean, std = 0, 1
    policy = -sum(logp * (advantage - mean) / std for logp, advantage, _, _ in steps)
    if "ppo" not in name:
        return policy / (len(episodes) * MAX_TOKENS)
    critic = sum((value - target) ** 2 / 2 for _, _, value, target in steps) / len(steps)
    return policy / sum(len(t.actions) for t in episodes) + VALUE_COEF * critic


@pytest.mark.parametrize(
    ("name", "kind", "budget"),
    [
        *[
            (name, "llama", budget)
            for name in ("reinforce", "rebn", "ppo", "turn_ppo")
            for budget in (1, 999)
        ],
        ("ppo", "gpt2", 40),
        ("turn_ppo", "gemma2", 40),
    ],
)
def test_the_gradient_is_that_of_a_plain_loop(name, kind, budget):
    rng, model, critic = random.Random(0), tiny.model(kind), "ppo" in name
    settings = {"gamma": GAMMA, "lam": LAM, "value_coef": VALUE_COEF, "kl_coef": BETA * critic}
    reference = tiny.model(kind, seed=1)
    update = make_update(
        copy.deepcopy(reference), algorithm=name, max_tokens=MAX_TOKENS, micro_batch_tokens=budget, **settings
    )
    head = [torch.randn(32, generator=torch.Generator().manual_seed(0)) / 8, torch.tensor([0.3])]
    weights = {**dict(model.named_parameters()), "fastrl_head.weight": head[0], "fastrl_head.bias": head[1]}
    update.learner.load_state_dict({f"weight/{key}": x.detach() for key, x in weights.items()})
    exact, head = copy.deepcopy(model).double(), [part.double().requires_grad_() for part in head]
    episodes = [random_episode(rng, i // 3) for i in range(9)]
    episodes = [replace(t, logprobs=read(exact, head, t)[0].tolist()) for t in episodes]
    assert any(t.branches and t.branches[-1] >= t.turns[-1].end for t in episodes)
    lost = [replace(episodes[0], turns=[replace(turn, reward=None) for turn in episodes[0].turns])]
    lost.append(Trajectory([], [], [], 3, False))

    gradients = []
    update.learner.optimizer.register_step_pre_hook(
        lambda optimizer, *_: gradients.extend(
            p.grad.to_dense().flatten().clone() for group in optimizer.param_groups for p in group["params"]
        )
    )
    update(episodes + lost)
    loss = naive_loss(name, exact, head, reference.double(), episodes)
    expected = torch.autograd.grad(loss, [*exact.parameters(), *(head if critic else [])])
    expected = torch.cat([part.flatten() for part in expected])
    assert (torch.cat(gradients) - expected).norm() < 1e-4 * expected.norm()


def test_grpo_gives_every_turn_the_advantage_of_the_episodes_total():
    batch = Experience.of([paying(0, 1), paying(0), paying(0, 0, 0), paying(0.5, -0.5)], 1)
    assert ALGORITHMS["grpo"].advantages(batch).tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize(("target", "factor"), [(1e-9, 1.1), (1e9, 0.9)])
def test_the_kl_coefficient_follows_its_target(target, factor):
    reference = tiny.model()
    with torch.no_grad():
        reference.lm_head.weight[5] = 0
        reference.lm_head.weight[6:] *= 30  # so that token 5 is far less likely there
    update = make_update(
        reference, algorithm="ppo", kl_coef=0.1, kl_target=target, kl_horizon=4, max_tokens=1
    )
    update.learner.model.load_state_dict(tiny.model().state_dict())
    metrics = update([paying(1), paying(0, 1)])
    assert metrics["episode_kl"] > 1
    assert (metrics["kl_coef"], math.isclose(update.kl_coef, 0.1 * factor, rel_tol=1e-6)) == (0.1, True)
