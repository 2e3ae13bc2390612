"""CISPO: the ratio is clipped as a weight, so a clipped token still has a gradient."""

from torch import Tensor

from fastrl.algorithms import grpo
from fastrl.algorithms.base import Algorithm, probability_ratio


def surrogate(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    ratio = probability_ratio(logp.detach(), old_logp)
    weight = ratio.clamp(1 - clip, 1 + clip_high)
    return -weight * advantages * logp, weight != ratio


ALGORITHM = Algorithm(grpo.advantages, clip=1.0, clip_high=4.0, surrogate=surrogate, old_logprobs="sampler")
