"""What stands around the delta rule in training: the convolution along a tree's paths, and the gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, multiprocessors, power_of_two
from fastrl_triton.numerics import narrow

_TILE = {"ROWS": 16, "BLOCK": 128}
_PROGRAMS = 4  # for each SM, when each keeps sums for a weight's gradient


@triton.jit
def _get(x, stride, rows, columns, inside):
    return tl.load(x + rows.to(tl.int64) * stride + columns, inside, other=0.0).to(tl.float32)


@triton.jit
def _put(x, stride, rows, columns, inside, values):
    tl.store(x + rows.to(tl.int64) * stride + columns, narrow(values, x.dtype.element_ty), inside)


@triton.jit
def _silu_slope(x):
    opening = tl.sigmoid(x)
    return opening * (1 + x * (1 - opening))


@triton.jit
def _tap(x, stride, ancestors, rows, columns, length, tap, C: tl.constexpr, WIDTH: tl.constexpr):
    source = tl.load(ancestors + rows * WIDTH + tap, rows < length, other=-1)
    return _get(x, stride, source, columns, (source >= 0) & (columns < C))


@triton.jit
def _convolved(x, stride, weight, ancestors, rows, columns, length, C: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for tap in tl.static_range(WIDTH):
        gain = tl.load(weight + tap * C + columns, columns < C, other=0.0)
        total += gain * _tap(x, stride, ancestors, rows, columns, length, tap, C, WIDTH)
    return total


@triton.jit(do_not_specialize=["length"])
def _conv_kernel(
    x, x_stride, weight, ancestors, y, y_stride, length,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = _convolved(x, x_stride, weight, ancestors, rows, columns, length, C, WIDTH)
    _put(y, y_stride, rows, columns, (rows < length) & (columns < C), total * tl.sigmoid(total))


@triton.jit(do_not_specialize=["length"])
def _slopes_kernel(
    x, x_stride, weight, ancestors, grad, grad_stride, sums, length,
    C: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns, taps = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TAPS)[:, None]
    of_weight = tl.zeros((TAPS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, length, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < length) & (columns < C)
        total = _convolved(x, x_stride, weight, ancestors, rows, columns, length, C, WIDTH)
        slope = _get(grad, grad_stride, rows, columns, inside) * _silu_slope(total)
        _put(grad, grad_stride, rows, columns, inside, slope)
        if sums is not None:
            for tap in tl.static_range(WIDTH):
                read = _tap(x, x_stride, ancestors, rows, columns, length, tap, C, WIDTH)
                of_weight += tl.where(taps == tap, tl.sum(slope * read, 0)[None, :], 0.0)
    if sums is not None:
        tl.store(
            sums + (tl.program_id(0) * WIDTH + taps) * C + columns, of_weight, (taps < WIDTH) & (columns < C)
        )


@triton.jit(do_not_specialize=["length"])
def _gather_kernel(
    slopes, stride, weight, ancestors, grad, grad_stride, length,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row's gradient from the rows just after it."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        readers = rows + (WIDTH - 1 - tap)
        reads = tl.load(ancestors + readers * WIDTH + tap, readers < length, other=-1) == rows
        gain = tl.load(weight + tap * C + columns, columns < C, other=0.0)
        total += gain * _get(slopes, stride, readers, columns, reads & (columns < C))
    _put(grad, grad_stride, rows, columns, (rows < length) & (columns < C), total)


@triton.jit(do_not_specialize=["count"])
def _forks_kernel(
    slopes, stride, weight, ancestors, grad, grad_stride, forks, count,
    C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds what the few rows that read across a fork owe to their ancestors, one after another."""
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for fork in range(count):
        row = tl.load(forks + fork)
        slope = _get(slopes, stride, row, columns, columns < C)
        for tap in tl.static_range(WIDTH - 1):
            to = tl.load(ancestors + row * WIDTH + tap) + tl.zeros((BLOCK,), tl.int32)
            inside = (to >= 0) & (to != row - (WIDTH - 1 - tap)) & (columns < C)
            more = slope * tl.load(weight + tap * C + columns, columns < C, other=0.0)
            _put(grad, grad_stride, to, columns, inside, _get(grad, grad_stride, to, columns, inside) + more)
        tl.debug_barrier()


def tree_conv_forward(x: Tensor, weight: Tensor, ancestors: Tensor, y: Tensor) -> None:
    args = (x, x.stride(0), weight, ancestors, y, y.stride(0), *x.shape, len(weight))
    launch(_conv_kernel, _grid(x), *args, **_TILE)


def tree_conv_backward(
    x: Tensor,
    weight: Tensor,
    ancestors: Tensor,
    forks: Tensor,
    grad_y: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor | None,
) -> None:
    (programs, across), width, sums = _grid(x), len(weight), None
    if grad_weight is not None:
        programs = min(programs, cdiv(_PROGRAMS * multiprocessors(x.device), across))
        sums = weight.new_empty(programs, *weight.shape)
    args = (x, x.stride(0), weight, ancestors, grad_y, grad_y.stride(0), sums, *x.shape)
    launch(_slopes_kernel, (programs, across), *args, width, power_of_two(width), **_TILE)
    shared = (grad_y, grad_y.stride(0), weight, ancestors, grad_x, grad_x.stride(0))
    launch(_gather_kernel, _grid(x), *shared, *x.shape, width, **_TILE)
    if len(forks):
        launch(_forks_kernel, (across,), *shared, forks, len(forks), x.shape[1], width, _TILE["BLOCK"])
    if sums is not None:
        torch.sum(sums, 0, out=grad_weight)


def _grid(x: Tensor) -> tuple[int, int]:
    return cdiv(len(x), _TILE["ROWS"]), cdiv(x.shape[1], _TILE["BLOCK"])


@triton.jit(do_not_specialize=["count"])
def _norm_kernel(
    x, gate, gate_stride, weight, y, grad_y, grad_x, grad_gate, grad_gate_stride, sums, count, eps,
    HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row of a tile is one head. Given `grad_y`, it goes backward too."""
    dims = tl.arange(0, BLOCK)[None, :]
    gain, of_gain = tl.load(weight + dims, dims < D, other=0.0), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside, tokens, columns = (rows < count) & (dims < D), rows // HEADS, rows % HEADS * D + dims
        unit, z = _get(x, D, rows, dims, inside), _get(gate, gate_stride, tokens, columns, inside)
        scale = tl.rsqrt(tl.sum(unit * unit, 1) / D + eps)[:, None]
        unit, silu = tl.where(inside, unit * scale, 0.0), z * tl.sigmoid(z)
        if grad_y is not None:
            upstream = _get(grad_y, D, rows, dims, inside)
            _put(
                grad_gate, grad_gate_stride, tokens, columns, inside, upstream * unit * gain * _silu_slope(z)
            )
            of_gain += upstream * silu * unit
            of_unit = upstream * silu * gain
            _put(
                grad_x,
                D,
                rows,
                dims,
                inside,
                (of_unit - unit * (tl.sum(of_unit * unit, 1) / D)[:, None]) * scale,
            )
        if y is not None:
            _put(y, D, rows, dims, inside, unit * gain * silu)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * D + dims, tl.sum(of_gain, 0)[None, :], dims < D)


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, y: Tensor, eps: float) -> None:
    count, tile = _norm_tiling(x)
    args = (x, gate, gate.stride(0), weight, y, None, None, None, 0, None, count, eps)
    launch(_norm_kernel, (cdiv(count, tile["ROWS"]),), *args, **tile)


def gated_norm_backward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    grad_y: Tensor,
    grad_x: Tensor,
    grad_gate: Tensor,
    y: Tensor | None,
    grad_weight: Tensor | None,
    eps: float,
) -> None:
    count, tile = _norm_tiling(x)
    programs, sums = cdiv(count, tile["ROWS"]), None
    if grad_weight is not None:
        programs = min(programs, _PROGRAMS * multiprocessors(x.device))
        sums = weight.new_empty(programs, len(weight))
    args = (
        x,
        gate,
        gate.stride(0),
        weight,
        y,
        grad_y,
        grad_x,
        grad_gate,
        grad_gate.stride(0),
        sums,
        count,
        eps,
    )
    launch(_norm_kernel, (programs,), *args, **tile)
    if sums is not None:
        torch.sum(sums, 0, out=grad_weight)


def _norm_tiling(x: Tensor) -> tuple[int, dict[str, int]]:
    length, heads, size = x.shape
    block = power_of_two(size)
    return length * heads, {"HEADS": heads, "D": size, "ROWS": max(1, 1024 // block), "BLOCK": block}
