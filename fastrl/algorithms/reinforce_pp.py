"""REINFORCE++: each token's return, net of the KL penalty, whitened over the whole batch."""

from torch import Tensor

from fastrl import ops
from fastrl.algorithms.base import Algorithm, whiten
from fastrl.algorithms.experience import Experience


def advantages(batch: Experience) -> Tensor:
    # Undiscounted, and in float64, so that equal rewards stay equal.
    returns = batch.over_tokens(batch.turns.rewards.flip(1).cumsum(1).flip(1))
    if batch.penalties is not None:
        returns = returns - ops.discounted_returns(batch.penalties, batch.mask)
    return whiten(returns, batch.mask)


ALGORITHM = Algorithm(advantages, reduction="token_mean", kl_in_reward=True, needs_groups=False)
