"""REINFORCE++: each token's return, net of the KL penalty, whitened over the whole batch."""

import torch
from torch import Tensor

from fastrl import ops
from fastrl.algorithms.base import Algorithm, Experience


def advantages(batch: Experience) -> Tensor:
    returns = batch.rewards[:, None].expand(batch.mask.shape)  # undiscounted, so every token has it in full
    if batch.penalties is not None:
        returns = returns - ops.discounted_returns(batch.penalties, batch.mask)
    values = returns[batch.mask]
    if len(values) < 2 or values.min() == values.max():
        return torch.zeros_like(returns)
    return torch.where(batch.mask, (returns - values.mean()) / (values.var() + 1e-8).sqrt(), 0.0)


ALGORITHM = Algorithm(advantages, reduction="token_mean", kl_in_reward=True, needs_groups=False)
