"""Episodes from stale weights give the gradient of the present ones."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from train.updates import make_update

from fastrl.types import Trajectory, Turn


@pytest.mark.parametrize("cap", [1e6, 2.0])
def test_the_expected_gradient_under_the_sampler_is_that_of_the_expected_reward(cap):
    """Every reply of one token is in the batch, its reward multiplied by how often the sampler gives it."""
    (prompt,), rewards = tiny.prompts(5), torch.randn(tiny.VOCAB, dtype=torch.float64)
    stale = tiny.logprobs(tiny.model(seed=1), prompt, [0])[0].detach()
    paid = tiny.VOCAB * stale.exp() * rewards
    batch = [
        Trajectory([*prompt, token], [Turn(5, 6, paid[token].item())], [stale[token].item()], token)
        for token in range(tiny.VOCAB)
    ]
    oracle = tiny.model().double()
    present = tiny.logprobs(oracle, prompt, [0])[0].exp()
    kept = (cap * stale.exp() / present.detach()).clamp(max=1)  # what the cap leaves of each reply
    assert (kept < 1).any() == (cap == 2)
    (-(kept * present * rewards).sum()).backward()

    update = make_update(
        tiny.model(), algorithm="reinforce", max_tokens=1, importance_cap=cap, learning_rate=0
    )
    torch.testing.assert_close(
        gradients(update, batch), [p.grad for p in oracle.parameters()], rtol=1e-3, atol=1e-5
    )


def test_the_expected_gradient_of_distillation_is_that_of_the_reverse_kl():
    """Every reply of one token is in the batch, as a uniform sampler gives them. None has a reward."""
    (prompt,), uniform = tiny.prompts(5), -math.log(tiny.VOCAB)
    batch = [Trajectory([*prompt, token], [Turn(5, 6, None)], [uniform], 0) for token in range(tiny.VOCAB)]
    batch.append(replace(batch[0], info={"error": "lost"}))
    oracle, teacher = tiny.model().double(), tiny.model("qwen2", seed=1)
    ours, theirs = (tiny.logprobs(model, prompt, [0], 0.8)[0] for model in (oracle, teacher))
    (0.5 * ours.exp() * (ours - theirs.detach())).sum().backward()

    settings = {"teacher_coef": 0.5, "temperature": 0.8, "importance_cap": 1e6, "learning_rate": 0}
    update = make_update(tiny.model(), teacher=teacher, **settings)
    torch.testing.assert_close(
        gradients(update, batch), [p.grad for p in oracle.parameters()], rtol=1e-3, atol=1e-5
    )
    assert update(batch)["teacher_kl"] == pytest.approx((ours - theirs).mean().item(), abs=1e-4)


def gradients(update, batch):
    found, learner = [], update.learner
    learner.optimizer.register_step_pre_hook(
        lambda *_: found.extend(p.grad.double() for p in learner.model.parameters())
    )
    update(batch)
    return found
