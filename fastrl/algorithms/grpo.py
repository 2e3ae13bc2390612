"""GRPO: each reward is standardised within its group."""

from torch import Tensor

from fastrl.algorithms.base import Algorithm, group_stats
from fastrl.algorithms.experience import Experience

EPSILON = 1e-6


def advantages(batch: Experience) -> Tensor:
    group = group_stats(batch.rewards, batch.groups)
    return group.centred / (group.std + EPSILON)


ALGORITHM = Algorithm(advantages, reduction="sequence_mean")
