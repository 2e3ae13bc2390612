"""SAPO: a sigmoid replaces the clip, so a token's gradient fades as its ratio leaves 1."""

import torch
from torch import Tensor

from fastrl.algorithms import grpo
from fastrl.algorithms.base import Algorithm, probability_ratio

TAU_POSITIVE, TAU_NEGATIVE = 1.0, 1.05  # the gate closes sooner on tokens that are pushed down


def surrogate(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    tau = torch.where(advantages > 0, TAU_POSITIVE, TAU_NEGATIVE)
    gate = 4 / tau * torch.sigmoid(tau * (probability_ratio(logp, old_logp) - 1))
    return -gate * advantages, torch.zeros_like(logp, dtype=torch.bool)


ALGORITHM = Algorithm(grpo.advantages, "sequence_mean", surrogate=surrogate, old_logprobs="sampler")
