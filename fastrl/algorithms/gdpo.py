"""GDPO: each reward is standardised within its group before they are added, so that none drowns the rest."""

import torch
from torch import Tensor

from fastrl.algorithms.base import Algorithm, group_stats
from fastrl.algorithms.experience import Experience

EPSILON = 1e-4


def advantages(batch: Experience) -> Tensor:
    total = torch.zeros_like(batch.rewards)
    for name, rewards in batch.components.items():
        group = group_stats(rewards, batch.groups)
        total += batch.weights[name] * group.centred / (group.std + EPSILON)
    # The batch's mean is already 0. Subtracting its rounding would give flat groups an advantage.
    scored = total[~batch.rewards.isnan()]
    return total / (scored.std() + EPSILON) if len(scored) > 1 else total


ALGORITHM = Algorithm(advantages)
