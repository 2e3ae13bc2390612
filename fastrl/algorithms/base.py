"""What an algorithm is, and the statistics that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.algorithms.experience import Experience


class Estimate(NamedTuple):
    """What an algorithm with a critic returns. All are [B, L]."""

    advantages: Tensor
    returns: Tensor  # what the critic should have said ...
    valued: Tensor  # ... where this is true


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[Experience], Tensor | Estimate]  # [B] or [B, L]; an Estimate if it has a critic
    reduction: str
    clip: float = 0.2
    clip_high: float | None = None
    ratio: str = "token"
    kl_in_reward: bool = False  # and not in the loss
    needs_groups: bool = True
    sampling_rounds: int = 1  # more than one: replace groups whose rewards are all equal
    critic: bool = False
    discounts: bool = False  # whether it reads gamma


def whiten(values: Tensor, mask: Tensor, correction: int = 1) -> Tensor:
    """To mean 0 and variance 1 over the whole batch. Equal values give exactly 0."""
    live = values[mask]
    if len(live) < 2 or live.min() == live.max():
        return torch.zeros_like(values)
    return torch.where(mask, (values - live.mean()) / (live.var(correction=correction) + 1e-8).sqrt(), 0.0)


class GroupStats(NamedTuple):
    """For each episode, over the scored episodes of its group."""

    centred: Tensor  # its reward less their mean; 0 if it has none
    std: Tensor
    size: Tensor


def group_stats(rewards: Tensor, groups: Tensor) -> GroupStats:
    index, scored = groups.unique(return_inverse=True)[1], ~rewards.isnan()

    def over_group(values: Tensor, how: str) -> Tensor:
        return torch.zeros_like(rewards).scatter_reduce(0, index, values, how, include_self=False)[index]

    # Measured from the group's best, equal rewards are exactly 0: a rounded mean would leave a remainder.
    gap = torch.where(scored, rewards - over_group(torch.where(scored, rewards, -torch.inf), "amax"), 0.0)
    size = over_group(scored.to(rewards.dtype), "sum")
    centred = torch.where(scored, gap - over_group(gap, "sum") / size.clamp(min=1), 0.0)
    return GroupStats(centred, (over_group(centred.square(), "sum") / (size - 1).clamp(min=1)).sqrt(), size)
