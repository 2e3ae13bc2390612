"""Grouped products for training. Pairs of a token and an expert are sorted by expert, so each has one run.

The grids depend on shapes alone, so nothing waits for the device and a graph can capture them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.matmul import product_tile, tiling
from fastrl_triton.numerics import dot, narrow


@triton.jit
def _rows(order, pairs, live, fan):
    return pairs if order is None else tl.load(order + pairs, live, other=0) // fan


@triton.jit(do_not_specialize=["fan"])
def _product_kernel(
    x, x_strides, x_order, weight, weight_strides, starts, y, y_stride, y_order, fan, experts, width, depth,
    ACCUMULATE: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their rows, and the next few their expert.
    tile, column_tile = (
        tl.program_id(0) // tl.cdiv(width, BLOCK_N),
        tl.program_id(0) % tl.cdiv(width, BLOCK_N),
    )
    each = tl.arange(0, BLOCK_E)
    lengths = tl.load(starts + each + 1, each < experts, other=0) - tl.load(
        starts + each, each < experts, other=0
    )
    tiles = (lengths + BLOCK_M - 1) // BLOCK_M
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < experts:
        pairs = tl.load(starts + expert) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_M
        pairs += tl.arange(0, BLOCK_M)
        live = pairs < tl.load(starts + expert + 1)
        columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = product_tile(
            x, x_strides, _rows(x_order, pairs, live, fan), live,
            weight + expert.to(tl.int64) * weight_strides[0], (weight_strides[2], weight_strides[1]),
            columns, columns < width, 0, depth, BLOCK_K,
        )  # fmt: skip
        places = y + _rows(y_order, pairs, live, 1).to(tl.int64)[:, None] * y_stride + columns[None, :]
        inside = live[:, None] & (columns < width)[None, :]
        if ACCUMULATE:
            acc += tl.load(places, inside, other=0.0).to(tl.float32)
        tl.store(places, narrow(acc, y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["a_fan", "b_fan"])
def _gradient_kernel(
    a, a_stride, a_order, a_fan, b, b_stride, b_order, b_fan, starts, out, out_strides, height, width,
    ACCUMULATE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    expert = tl.program_id(2)
    stop = tl.load(starts + expert + 1)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.load(starts + expert), stop, BLOCK_K):
        pairs = first + tl.arange(0, BLOCK_K)
        live = pairs < stop
        of_a, of_b = _rows(a_order, pairs, live, a_fan), _rows(b_order, pairs, live, b_fan)
        left = tl.load(
            a + of_a.to(tl.int64)[None, :] * a_stride + rows, live[None, :] & (rows < height), other=0.0
        )
        right = tl.load(
            b + of_b.to(tl.int64)[:, None] * b_stride + columns, live[:, None] & (columns < width), other=0.0
        )
        acc = dot(left, right, acc)
    places = out + expert.to(tl.int64) * out_strides[0] + rows * out_strides[1] + columns
    inside = (rows < height) & (columns < width)
    if ACCUMULATE:
        acc += tl.load(places, inside, other=0.0)
    tl.store(places, acc, inside)


def grouped_product(
    x: Tensor,
    x_order: Tensor | None,
    weight: Tensor,
    starts: Tensor,
    y: Tensor,
    y_order: Tensor | None,
    accumulate: bool,
) -> None:
    (experts, width, depth), pairs = weight.shape, len(x if x_order is None else x_order)
    # A token's experts write side by side, and are summed afterwards: atomics would not be reproducible.
    out = y if y_order is None else x.new_empty(pairs, width)
    tile = _tiling(x, weight, BLOCK_N=width, BLOCK_K=depth)
    grid = ((pairs // tile["BLOCK_M"] + min(experts, pairs)) * cdiv(width, tile["BLOCK_N"]),)
    args = (x, x.stride(), x_order, weight, weight.stride(), starts, out, out.stride(0), y_order)
    sizes = (pairs // max(1, len(x)), experts, width, depth, accumulate and y_order is None)
    launch(_product_kernel, grid, *args, *sizes, power_of_two(experts), **tile)
    if y_order is not None:
        y += out.view(len(y), -1, width).sum(1, dtype=torch.float32)


def grouped_gradient(
    a: Tensor,
    a_order: Tensor | None,
    b: Tensor,
    b_order: Tensor | None,
    starts: Tensor,
    out: Tensor,
    accumulate: bool,
) -> None:
    experts, height, width = out.shape
    pairs, tile = len(a if a_order is None else a_order), _tiling(a, b, BLOCK_M=height, BLOCK_N=width)
    sides = (a, a.stride(0), a_order, pairs // len(a), b, b.stride(0), b_order, pairs // len(b))
    grid = (cdiv(height, tile["BLOCK_M"]), cdiv(width, tile["BLOCK_N"]), experts)
    launch(_gradient_kernel, grid, *sides, starts, out, out.stride(), height, width, accumulate, **tile)


def _tiling(a: Tensor, b: Tensor, **sizes: int) -> dict[str, int]:
    """An adapter's thin side gets a thin tile. Eight warps leave registers for the gathered addresses."""
    tile = tiling(a, b) | {"num_warps": 8}
    return tile | {side: min(tile[side], power_of_two(size, 16)) for side, size in sizes.items()}
