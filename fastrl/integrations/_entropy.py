"""Entropy alone, which peers ask for apart from log-probabilities."""

import torch
from torch import Tensor

from fastrl import ops


def entropy(logits: Tensor) -> Tensor:
    any_token = logits.new_zeros(logits.shape[:-1], dtype=torch.long)
    return ops.logprobs_and_entropy(logits, any_token)[1]
