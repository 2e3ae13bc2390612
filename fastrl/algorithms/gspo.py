"""GSPO: GRPO with one importance ratio for a whole response. It moves little, so the clip is tight."""

from fastrl.algorithms import grpo
from fastrl.algorithms.base import Algorithm

ALGORITHM = Algorithm(grpo.advantages, reduction="sequence_mean", clip=3e-4, clip_high=4e-4, ratio="sequence")
