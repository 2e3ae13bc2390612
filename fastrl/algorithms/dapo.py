"""DAPO: GRPO with a higher upper clip, a mean over tokens, dynamic sampling and a soft length limit."""

from dataclasses import replace

from torch import Tensor

from fastrl.algorithms import grpo
from fastrl.algorithms.base import Algorithm
from fastrl.algorithms.experience import Experience

OVERLONG_SHARE = 0.2  # of max_tokens: over this last stretch the penalty grows from 0 to 1


def advantages(batch: Experience) -> Tensor:
    stretch = OVERLONG_SHARE * batch.max_tokens
    overlong = (batch.turns.lengths.amax(1).double() - (batch.max_tokens - stretch)).clamp(min=0) / stretch
    return grpo.advantages(replace(batch, rewards=batch.rewards - overlong))


ALGORITHM = Algorithm(advantages, reduction="token_mean", clip_high=0.28, sampling_rounds=4)
