"""REINFORCE: a turn's advantage is its discounted return. The discount counts turns, not tokens."""

from torch import Tensor

from fastrl import ops
from fastrl.algorithms.base import Algorithm
from fastrl.algorithms.experience import Experience


def turn_returns(batch: Experience) -> Tensor:
    return ops.discounted_returns(batch.turns.rewards.float(), batch.turns.mask, gamma=batch.gamma)


def advantages(batch: Experience) -> Tensor:
    return batch.over_tokens(turn_returns(batch))


ALGORITHM = Algorithm(advantages, reduction="constant", needs_groups=False, discounts=True)
