"""Generalised advantage estimation, one step at a time."""

import torch
from torch import Tensor

from fastrl.reference.precision import widen


def gae(
    rewards: Tensor,
    values: Tensor | None,
    mask: Tensor | None,
    dones: Tensor | None,
    bootstrap: Tensor | None,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    rewards = widen(rewards)
    values = torch.zeros_like(rewards) if values is None else values.to(rewards.dtype)
    acts = torch.ones_like(rewards, dtype=torch.bool) if mask is None else mask != 0
    ends = torch.zeros_like(acts) if dones is None else dones != 0

    advantages = torch.zeros_like(rewards)
    next_advantage = rewards.new_zeros(len(rewards))
    next_value = next_advantage if bootstrap is None else bootstrap.to(rewards.dtype)
    for t in reversed(range(rewards.shape[1])):
        future = torch.where(ends[:, t], 0.0, gamma * (next_value + lam * next_advantage))
        advantage = rewards[:, t] + future - values[:, t]
        advantages[:, t] = torch.where(acts[:, t], advantage, 0.0)
        next_advantage = torch.where(acts[:, t], advantage, next_advantage)
        next_value = torch.where(acts[:, t], values[:, t], next_value)
    return advantages, torch.where(acts, advantages + values, 0.0)
