"""Reward functions in TRL's calling convention, and a verifier for mathematics."""

from fastrl.rewards.scoring import RewardError
from fastrl.rewards.verifier import math_reward

__all__ = ["RewardError", "math_reward"]
