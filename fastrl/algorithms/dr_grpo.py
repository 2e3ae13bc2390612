"""Dr. GRPO: GRPO without its two biases. Nothing is divided by a group's spread or a response's length."""

from torch import Tensor

from fastrl.algorithms.base import Algorithm, group_stats
from fastrl.algorithms.experience import Experience


def advantages(batch: Experience) -> Tensor:
    return group_stats(batch.rewards, batch.groups).centred


ALGORITHM = Algorithm(advantages, reduction="constant")
