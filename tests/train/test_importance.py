"""Episodes from stale weights give the gradient of the present ones."""

import pytest
import tiny
import torch

from fastrl.train import TrainConfig
from fastrl.train.learner import Learner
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

    config = TrainConfig(algorithm="reinforce", max_tokens=1, importance_cap=cap, learning_rate=0)
    learner, grads = Learner(tiny.model(), config), []
    learner.optimizer.register_step_pre_hook(
        lambda *_: grads.extend(p.grad.double() for p in learner.parameters)
    )
    learner.update(batch)
    torch.testing.assert_close(grads, [p.grad for p in oracle.parameters()], rtol=1e-3, atol=1e-5)
