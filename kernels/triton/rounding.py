"""Rounds weights to bfloat16, each with an offset of its own."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch

_BLOCK = 2048


@triton.jit(do_not_specialize=["start"])
def _narrow_kernel(weight, out, table, count, start, scale, rows, PERIOD: tl.constexpr, BLOCK: tl.constexpr):
    first, lanes = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    at = first + lanes
    x = tl.load(weight + at, at < count) * scale
    offset = tl.load(table + (start + first) % PERIOD + lanes)
    halves = tl.where(x == x, (x.to(tl.int32, bitcast=True) + offset) >> 16, 0x7FC0)
    place = at if rows is None else at // rows[0] * rows[1] + at % rows[0]
    tl.store(out + place, halves.to(tl.int16).to(tl.bfloat16, bitcast=True), at < count)


def narrow(weight: Tensor, out: Tensor, table: Tensor, start: int, scale: float) -> None:
    count, rows = weight.numel(), None if out.is_contiguous() else (out.shape[1], out.stride(0))
    args = (weight, out, table, count, start, float(scale), rows, len(table) // 2, _BLOCK)
    launch(_narrow_kernel, (cdiv(count, _BLOCK),), *args)
