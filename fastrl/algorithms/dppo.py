"""DPPO: the trust region bounds the change in a token's probability, and not its ratio.

A rare token may then grow many times likelier, while a common one is held sooner than PPO holds it.
"""

import torch
from torch import Tensor

from fastrl.algorithms import dr_grpo
from fastrl.algorithms.base import Algorithm, probability_ratio

MAX_WEIGHT = 10_000.0


def surrogate(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    change = logp.detach().exp() - old_logp.exp()
    outside = torch.where(advantages > 0, change > clip_high, change < -clip)
    weight = probability_ratio(logp.detach(), old_logp).clamp(max=MAX_WEIGHT) * ~outside
    return -weight * advantages * logp, outside


ALGORITHM = Algorithm(dr_grpo.advantages, "constant", clip=0.15, surrogate=surrogate, old_logprobs="sampler")
