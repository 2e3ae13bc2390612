"""Brings small per-token inputs to the few layouts that kernels read."""

import torch
from torch import Tensor

_FLAG_DTYPES = (torch.bool, torch.float32, torch.int64)


def as_floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def as_flags(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if tensor.dtype in _FLAG_DTYPES else tensor != 0).contiguous()
