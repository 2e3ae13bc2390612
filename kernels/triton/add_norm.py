"""Adds a branch to the float32 residual stream, and gives the stream's RMS norm in the products' dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, multiprocessors, power_of_two
from fastrl_triton.numerics import narrow

_PROGRAMS = 4  # for each SM. Each keeps a sum for the weight's gradient, so few take many rows each.


@triton.jit
def _tile(first, length, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = (first + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    return rows.to(tl.int64) * WIDTH + columns, (rows < length) & (columns < WIDTH)


@triton.jit(do_not_specialize=["length"])
def _forward_kernel(
    x, delta, weight, stream, normed, length, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, inside = _tile(tl.program_id(0) * ROWS, length, WIDTH, ROWS, BLOCK)
    total = tl.load(x + at, inside, other=0.0)
    if delta is not None:
        total += tl.load(delta + at, inside, other=0.0).to(tl.float32)
    if stream is not None:
        tl.store(stream + at, total, inside)
    columns = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + columns, columns < WIDTH, other=0.0)
    scale = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + eps)[:, None]
    tl.store(normed + at, narrow(total * scale * gain, normed.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["length"])
def _backward_kernel(
    stream, weight, grad_normed, grad_stream, grad_x, grad_delta, normed, sums, length, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, columns < WIDTH, other=0.0)[None, :]
    grad_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, length, tl.num_programs(0) * ROWS):
        at, inside = _tile(first, length, WIDTH, ROWS, BLOCK)
        x = tl.load(stream + at, inside, other=0.0)
        upstream = tl.load(grad_normed + at, inside, other=0.0).to(tl.float32)
        passing = tl.load(grad_stream + at, inside, other=0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        along = (tl.sum(upstream * gain * x, 1) / WIDTH)[:, None] * scale
        unit = tl.where(inside, x * scale, 0.0)
        grad = passing + (upstream * gain - unit * along) * scale
        tl.store(grad_x + at, grad, inside)
        if grad_delta is not None:
            tl.store(grad_delta + at, narrow(grad, grad_delta.dtype.element_ty), inside)
        if normed is not None:
            tl.store(normed + at, narrow(unit * gain, normed.dtype.element_ty), inside)
        if sums is not None:
            grad_gain += upstream * unit
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + columns, tl.sum(grad_gain, 0), columns < WIDTH)


def add_norm_forward(
    x: Tensor, delta: Tensor | None, weight: Tensor, stream: Tensor | None, normed: Tensor, eps: float
) -> None:
    length, tile = len(x), _tiling(x.shape[1])
    launch(
        _forward_kernel, (cdiv(length, tile["ROWS"]),), x, delta, weight, stream, normed, length, eps, **tile
    )


def add_norm_backward(
    stream: Tensor,
    weight: Tensor,
    grad_normed: Tensor,
    grad_stream: Tensor,
    grad_x: Tensor,
    grad_delta: Tensor | None,
    normed: Tensor | None,
    grad_weight: Tensor | None,
    eps: float,
) -> None:
    length, tile = len(stream), _tiling(stream.shape[1])
    programs = min(cdiv(length, tile["ROWS"]), _PROGRAMS * multiprocessors(stream.device))
    sums = None if grad_weight is None else stream.new_empty(programs, stream.shape[1])
    args = (stream, weight, grad_normed, grad_stream, grad_x, grad_delta, normed, sums, length, eps)
    launch(_backward_kernel, (programs,), *args, **tile)
    if sums is not None:
        torch.sum(sums, 0, out=grad_weight)


def _tiling(width: int) -> dict[str, int]:
    """Eight values a thread, up to a width of 4,096."""
    block = power_of_two(width)
    rows = max(1, 2048 // block)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(16, rows * block // 256)}
