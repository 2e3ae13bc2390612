"""A mixture of experts in the engine. Grids cover the worst case, and programs find their work on the device.

No row is moved: a product gathers its expert's rows as it loads them, and scatters the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import INF, LOWEST, dot, narrow


@triton.jit(do_not_specialize=["length"])
def _choose_kernel(
    logits, positions, chosen, weights, length, chosen_stride,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, ranks = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_K)[None, :]
    x = tl.load(logits + rows * EXPERTS + experts, (rows < length) & (experts < EXPERTS), other=0.0)
    x = tl.where(experts < EXPERTS, x.to(tl.float32), -INF)
    powers = tl.exp(x - tl.max(x, 1, keep_dims=True))
    # Whatever the logits hold, a row's experts are distinct. A NaN reaches its weights through `powers`.
    left = tl.where(experts < EXPERTS, tl.where(x > LOWEST, x, LOWEST), -INF)
    best, shares = tl.zeros((ROWS, BLOCK_K), tl.int32), tl.zeros((ROWS, BLOCK_K), tl.float32)
    for rank in range(TOP_K):
        top = tl.min(tl.where(left == tl.max(left, 1, keep_dims=True), experts, BLOCK), 1, keep_dims=True)
        share = tl.sum(powers * tl.where(experts == top, 1.0, 0.0), 1, keep_dims=True)
        best, shares = tl.where(ranks == rank, top, best), tl.where(ranks == rank, share, shares)
        left = tl.where(experts == top, -INF, left)
    total = tl.sum(shares, 1, keep_dims=True) if RENORMALIZED else tl.sum(powers, 1, keep_dims=True)
    live = tl.load(positions + rows, rows < length, other=-1) >= 0
    inside = (rows < length) & (ranks < TOP_K)
    tl.store(chosen + rows * chosen_stride + ranks, tl.where(live, best, -1), inside)
    tl.store(weights + rows * TOP_K + ranks, tl.where(live, shares / total, 0.0), inside)


@triton.jit(do_not_specialize=["pairs"])
def _gather_kernel(
    chosen, order, counts, pairs, chosen_stride, order_stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    expert, count = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (
            tl.load(chosen + pair // TOP_K * chosen_stride + pair % TOP_K, pair < pairs, other=-1) == expert
        )
        ones = mine.to(tl.int32)
        tl.store(order + expert * order_stride + count + tl.cumsum(ones, 0) - 1, pair, mine)
        count += tl.sum(ones, 0)
    tl.store(counts + expert, count)


@triton.jit
def _accumulate(acc, x, live, w, in_columns, w_stride, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr):
    depth = tl.arange(0, BLOCK_K)
    for start in range(0, DEPTH, BLOCK_K):
        at = start + depth
        a = tl.load(x[:, None] + at[None, :], live[:, None] & (at < DEPTH)[None, :], other=0.0)
        b = tl.load(
            w[None, :] + at[:, None] * w_stride, in_columns[None, :] & (at < DEPTH)[:, None], other=0.0
        )
        acc = dot(a, b, acc)
    return acc


@triton.jit
def _product_kernel(
    x, weight, bias, low, b, order, counts, out, order_stride, expert_stride, column_stride, depth_stride,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    REPEAT: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    experts, tile = tl.arange(0, BLOCK_E), tl.program_id(1)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, other=0), BLOCK_M)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = places < tl.load(counts + expert)
    pairs = tl.load(order + expert * order_stride + places, live, other=0).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_columns = columns < OUTPUTS

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    w = weight + expert * expert_stride + columns * column_stride
    acc = _accumulate(acc, x + pairs // REPEAT * INPUTS, live, w, in_columns, depth_stride, INPUTS, BLOCK_K)
    if low is not None:
        acc = _accumulate(
            acc, low + pairs * RANK, live, b + (expert * OUTPUTS + columns) * RANK, in_columns, 1, RANK, 16
        )
    if bias is not None:
        acc += tl.load(bias + expert * OUTPUTS + columns, in_columns, other=0.0).to(tl.float32)[None, :]
    out += pairs[:, None] * OUTPUTS + columns[None, :]
    tl.store(out, narrow(acc, out.dtype.element_ty), live[:, None] & in_columns[None, :])


@triton.jit
def _mix_kernel(
    results, weights, shared_gate, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if shared_gate is not None:
        gate = tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
        total = gate * tl.load(out + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(weights + pair) * tl.load(results + pair * WIDTH + columns, inside, other=0.0).to(
            tl.float32
        )
    tl.store(out + row * WIDTH + columns, narrow(total, out.dtype.element_ty), inside)


def route_rows(
    logits: Tensor,
    positions: Tensor,
    chosen: Tensor,
    weights: Tensor,
    order: Tensor,
    counts: Tensor,
    renormalized: bool,
) -> None:
    (rows, experts), top_k = logits.shape, chosen.shape[1]
    block = power_of_two(experts)
    tile = (max(1, 1024 // block), block, power_of_two(top_k))
    args = (logits, positions, chosen, weights, rows, chosen.stride(0), experts, top_k, renormalized)
    launch(_choose_kernel, (cdiv(rows, tile[0]),), *args, *tile)
    strides = (chosen.stride(0), order.stride(0))
    launch(_gather_kernel, (experts,), chosen, order, counts, rows * top_k, *strides, top_k, 1024)


def expert_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    b: Tensor | None,
    order: Tensor,
    counts: Tensor,
    out: Tensor,
) -> None:
    (experts, outputs, inputs), pairs = weight.shape, len(out)
    # With few rows for each expert the weights bound the time, and narrow tiles spread them over more SMs.
    few = pairs <= 16 * experts or x.dtype == torch.float32
    block_m, block_n, block_k = (16, 64, 256 // x.itemsize) if few else (64, 128, 64)
    block_n, block_k = min(block_n, power_of_two(outputs, 16)), min(block_k, power_of_two(inputs, 16))
    grid = (cdiv(outputs, block_n), min(experts, pairs) + pairs // block_m)
    args = (x, weight, bias, low, b, order, counts, out, order.stride(0), *weight.stride())
    sizes = (experts, inputs, outputs, 0 if low is None else low.shape[1], pairs // len(x))
    launch(
        _product_kernel, grid, *args, *sizes, power_of_two(experts), block_m, block_n, block_k, num_stages=3
    )


def mix_experts(results: Tensor, weights: Tensor, shared_gate: Tensor | None, out: Tensor) -> None:
    rows, top_k, width = results.shape
    block = min(1024, power_of_two(width))
    launch(_mix_kernel, (rows, cdiv(width, block)), results, weights, shared_gate, out, width, top_k, block)
