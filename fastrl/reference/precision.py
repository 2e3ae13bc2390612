"""The dtype that sums are taken in."""

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """float32, or float64 if the tensor already is."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
