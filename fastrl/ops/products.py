"""Matrix products that sum in float32, whatever their operands and their result are."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends, buffers


def product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None, total: Tensor | None = None) -> Tensor:
    """a @ b in `dtype`, or in a's, added in place to `total` if there is one. Autocast must be off.

    Sums of half-precision operands reach float32 without being rounded on the way. On a CPU, `b` may be
    narrower than `a`, as a frozen matrix is that stays in its stored precision.
    """
    dtype = dtype or a.dtype
    if (
        a.is_cpu
        and (total is None or total.stride(1) == 1)
        and backends.choose("matmul", None, a, b) == "cpu"
    ):
        result = buffers.activation(a, (len(a), b.shape[1]), dtype) if total is None else total
        if a.shape[1] != len(b) or (result.shape, result.dtype) != ((len(a), b.shape[1]), dtype):
            raise ValueError(
                f"{list(a.shape)} by {list(b.shape)} does not give {list(result.shape)} in {dtype}"
            )
        backends.kernels("cpu").matmul(a, b, total, result)
        return result
    b = b.to(a.dtype)
    if dtype == a.dtype:
        return a @ b if total is None else total.addmm_(a, b)
    if dtype == torch.float32 and a.device.type in ("cuda", "meta"):  # torch has `out_dtype` nowhere else
        if total is None:
            return torch.mm(a, b, out_dtype=dtype)
        return torch.addmm(total, a, b, out_dtype=dtype, out=total)
    return (a @ b).to(dtype) if total is None else total.add_(a @ b)


def without_autocast(device: torch.device) -> Any:
    known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if known else contextlib.nullcontext()
