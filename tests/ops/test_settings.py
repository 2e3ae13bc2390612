"""Settings in the forms that callers tend to have them."""

import math

import numpy as np
import torch

from fastrl import ops


def test_per_row_settings_may_be_arrays():
    logits, temperature = torch.randn(3, 50), np.array([0.0, 0.5, 2.0])
    given = ops.sample(logits, temperature=temperature, top_k=np.int64(5), seed=1)
    torch.testing.assert_close(
        given, ops.sample(logits, temperature=torch.tensor(temperature), top_k=5, seed=1)
    )


def test_a_number_may_be_a_scalar_tensor():
    returns = ops.discounted_returns(torch.tensor([[0.0, 0.0, 1.0]]), gamma=torch.tensor(0.5))
    assert returns.tolist() == [[0.25, 0.5, 1.0]]


def test_an_infinite_dual_clip_is_off_and_results_unpack_in_the_documented_order():
    logp = torch.full((1, 1), math.log(5))
    loss, clipped, approx_kl, *_ = ops.ppo_loss(logp, torch.zeros(1, 1), -torch.ones(1), dual_clip=math.inf)
    torch.testing.assert_close(
        [loss.item(), clipped.item(), approx_kl.item()], [5.0, 0.0, -math.log(5)], atol=1e-5, rtol=0
    )
