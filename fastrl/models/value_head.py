"""A critic that shares the policy's body."""

import torch
from torch import Tensor
from torch.nn import functional


class ValueHead(torch.nn.Module):
    """Starts at 0 everywhere. Its input is normalised, so that one learning rate suits most models."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(width))
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        # Not a matrix product, which autocast would round to bfloat16.
        return (functional.rms_norm(hidden.float(), hidden.shape[-1:]) * self.weight).sum(-1) + self.bias
