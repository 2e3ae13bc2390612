"""RLOO: the baseline of an episode is the mean reward of the others in its group."""

from torch import Tensor

from fastrl.algorithms.base import Algorithm, group_stats
from fastrl.algorithms.experience import Experience


def advantages(batch: Experience) -> Tensor:
    rewards = batch.rewards if batch.penalties is None else batch.rewards - batch.penalties.sum(1)
    group = group_stats(rewards, batch.groups)
    return group.centred * group.size / (group.size - 1).clamp(min=1)


ALGORITHM = Algorithm(advantages, reduction="sequence_sum", kl_in_reward=True)
