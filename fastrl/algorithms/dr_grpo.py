"""Dr. GRPO: GRPO without its two biases. Nothing is divided by a group's spread or a response's length."""

from torch import Tensor

from fastrl.algorithms.base import Algorithm, Experience, group_stats


def advantages(batch: Experience) -> Tensor:
    return group_stats(batch.rewards, batch.groups).centred


ALGORITHM = Algorithm(advantages, reduction="constant")
