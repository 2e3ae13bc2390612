"""Narrow copies of trained weights. `fastrl.reference.rounding` says why they are not rounded to nearest."""

import zlib

import torch
from torch import Tensor

from fastrl.ops import backends
from fastrl.reference.rounding import PERIOD, offsets


def narrow(
    weight: Tensor,
    name: str,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    scale: float = 1.0,
    backend: str | None = None,
) -> Tensor:
    """`weight * scale` in `dtype`, or in `out`. Without `out`, it may share the weight's memory.

    Only bfloat16 is rounded without bias. The result depends on the values and the `name` alone, so every
    copy of a whole parameter agrees, on any device, and a value that bfloat16 can hold stays as it is.
    """
    weight, dtype = weight.detach(), dtype if out is None else out.dtype
    if dtype != torch.bfloat16 or (weight.dtype == dtype and scale == 1) or not weight.numel():
        weight = weight if scale == 1 else weight * scale
        return weight.to(dtype) if out is None else out.copy_(weight)
    out = weight.new_empty(weight.shape, dtype=dtype) if out is None else out
    if out.shape != weight.shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but its copy has {list(out.shape)}")
    weight = weight.to(out.device, torch.float32).resolve_neg().contiguous()
    direct = out.is_contiguous() or (out.dim() == 2 and out.stride(1) == 1)
    result = out if direct else weight.new_empty(weight.shape, dtype=dtype)
    kernels = backends.kernels(backends.choose("narrow", backend, weight))
    kernels.narrow(weight, result, offsets(out.device), zlib.crc32(name.encode()) % PERIOD, scale)
    return out if direct else out.copy_(result)
