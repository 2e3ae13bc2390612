"""On-policy distillation: rewards are ignored, and the teacher's term is a token's whole advantage."""

import torch

from fastrl.algorithms.base import Algorithm

ALGORITHM = Algorithm(lambda batch: torch.zeros_like(batch.rewards), needs_groups=False, needs_rewards=False)
