"""Matrix products with float32 results, for operands with any strides and dtypes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, multiprocessors
from fastrl_triton.numerics import dot

GROUP = tl.constexpr(8)
_LEAST_DEPTH = 256  # of a split: below it, partial results cost more traffic than the operands


@triton.jit
def locate_tile(row_tiles, column_tiles):
    """This program's tile. Neighbouring programs cover GROUP rows of tiles, so L2 serves both operands."""
    first = tl.program_id(0) // (GROUP * column_tiles) * GROUP
    within = tl.program_id(0) % (GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, GROUP)
    return first + within % height, within // height


@triton.jit
def product_tile(
    a, a_strides, rows, rows_inside, b, b_strides, columns, columns_inside, start, stop,
    BLOCK_K: tl.constexpr, TF32: tl.constexpr = False,
):  # fmt: skip
    """a[rows, start:stop] @ b[start:stop, columns], with zeros outside."""
    steps = tl.arange(0, BLOCK_K)
    a += rows.to(tl.int64)[:, None] * a_strides[0] + (start + steps).to(tl.int64)[None, :] * a_strides[1]
    b += (start + steps).to(tl.int64)[:, None] * b_strides[0] + columns.to(tl.int64)[None, :] * b_strides[1]
    leap = tl.full((), BLOCK_K, tl.int64)
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for k in range(start, stop, BLOCK_K):
        inside = steps < stop - k
        left = tl.load(a, rows_inside[:, None] & inside[None, :], other=0.0)
        right = tl.load(b, inside[:, None] & columns_inside[None, :], other=0.0)
        acc = dot(left, right, acc, TF32)
        a += leap * a_strides[1]
        b += leap * b_strides[0]
    return acc


@triton.jit(do_not_specialize=["steps_per_split", "accumulate"])
def _matmul_kernel(
    a, a_strides, b, b_strides, out, height, width, depth, steps_per_split, accumulate,
    TF32: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row_tile, column_tile = locate_tile(tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N))
    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    start = split * steps_per_split * BLOCK_K
    stop = tl.minimum(start + steps_per_split * BLOCK_K, depth)
    acc = product_tile(
        a, a_strides, rows, rows < height, b, b_strides, columns, columns < width, start, stop, BLOCK_K, TF32
    )
    out += (split.to(tl.int64) * height + rows[:, None]) * width + columns[None, :]
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    if accumulate != 0:
        acc += tl.load(out, inside)
    tl.store(out, acc, inside)


def tiling(a: Tensor, b: Tensor, tf32: bool = False) -> dict[str, Any]:
    if a.dtype == b.dtype != torch.float32:
        # With four warps and at most 96 KB, two programs share an SM of an A100 or H100, and one's epilogue
        # hides behind the other's products. Epilogues spill a little; the inner loop does not.
        return {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
    if tf32:
        return {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 3}
    return {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 16, "num_warps": 8, "num_stages": 3}


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, tf32: bool) -> None:
    """out = a @ b, or out += a @ b. Too few tiles to fill the device are split along the depth as well."""
    (height, depth), width = a.shape, b.shape[1]
    tile = tiling(a, b, tf32)
    tiles = cdiv(height, tile["BLOCK_M"]) * cdiv(width, tile["BLOCK_N"])
    splits = max(1, min(2 * multiprocessors(a.device) // tiles, depth // _LEAST_DEPTH))
    parts = out if splits == 1 else out.new_empty((splits, height, width))
    args = (a, a.stride(), b, b.stride(), parts, height, width, depth, cdiv(depth, splits * tile["BLOCK_K"]))
    launch(_matmul_kernel, (tiles, splits), *args, int(accumulate and splits == 1), tf32, **tile)
    if splits > 1 and accumulate:
        out += parts.sum(0)
    elif splits > 1:
        torch.sum(parts, 0, out=out)
