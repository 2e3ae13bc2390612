"""Attention over a packed tree, with no dense mask: query i sees key j when j <= i < subtree_end[j]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton import flash
from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.tree_blocks import FAR, Summaries, next_key_run, summarise, visible


@triton.jit(do_not_specialize=["length"])
def _forward_kernel(
    q, k, v, out, strides, positions, subtree_end, summary, lse, length, window, rate,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    q_stride, k_stride, v_stride, out_stride = strides
    # Late blocks tend to see the most keys, so they start first. Heads that share keys run side by side.
    head = tl.program_id(0) % HEADS
    first = (tl.cdiv(length, KEPT) - 1 - tl.program_id(0) // HEADS) * KEPT
    k += head // (HEADS // KV_HEADS) * D
    v += head // (HEADS // KV_HEADS) * D
    rows = first + tl.arange(0, KEPT)
    live = rows < length
    query = flash.load_vectors(q + rows.to(tl.int64) * q_stride + head * D, live, D, BLOCK_D)
    position = tl.load(positions + rows, live, other=FAR)
    lowest = tl.min(position, 0)

    top, total, acc = flash.begin(query)
    cursor, stop = (
        tl.load(summary[3] + first // STREAMED),
        tl.cdiv(tl.minimum(first + KEPT, length), STREAMED),
    )
    while cursor < stop:
        start, cursor = next_key_run(summary, cursor, stop, first, lowest, window)
        for block in range(start, cursor):
            columns = block * STREAMED + tl.arange(0, STREAMED)
            inside = columns < length
            key = flash.load_vectors(k + columns.to(tl.int64) * k_stride, inside, D, BLOCK_D)
            value = flash.load_vectors(v + columns.to(tl.int64) * v_stride, inside, D, BLOCK_D)
            key_end = tl.load(subtree_end + columns, inside, other=0)[None, :]
            key_position = tl.load(positions + columns, inside, other=0)[None, :]
            sees = visible(rows[:, None], position[:, None], columns[None, :], key_position, key_end, window)
            top, total, acc = flash.absorb(top, total, acc, query, key, value, sees, rate)

    result, log_total = flash.finish(top, total, acc)
    flash.store_vectors(out + rows.to(tl.int64) * out_stride + head * D, result, live, D)
    tl.store(lse + head.to(tl.int64) * length + rows, log_total, live)


def tree_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    out: Tensor,
    lse: Tensor,
    window: int,
    summaries: Summaries | None = None,
) -> None:
    """q and out are [T, heads, D], k and v [T, kv_heads, D], each with any token stride. `window` 0 is off.

    `positions` and `subtree_end` are int32 [T]. lse [heads, T] is float32, and only for the backward pass.
    """
    length, heads, head_size = q.shape
    if length == 0:
        return
    tile = _tiling(q)
    tensors = (q, k, v, out)
    tree = (positions, subtree_end, summarise(positions, subtree_end, tile["STREAMED"], summaries))
    sizes = (length, window or None, flash.score_rate(head_size), heads, k.shape[1], head_size)
    strides = tuple(x.stride(0) for x in tensors)
    launch(
        _forward_kernel, (cdiv(length, tile["KEPT"]) * heads,), *tensors, strides, *tree, lse, *sizes, **tile
    )


def _tiling(q: Tensor) -> dict[str, int]:
    """The largest tiles that fit in 99 KB of shared memory and in the registers."""
    block_d = power_of_two(q.shape[2], 16)
    if q.dtype == torch.float32:
        kept, streamed, warps, stages = (32, 32, 8, 2) if block_d <= 64 else (16, 16, 8, 2)
    else:
        kept, streamed, warps, stages = {128: (128, 64, 8, 2), 256: (64, 32, 8, 2)}.get(
            block_d, (128, 64, 8, 3)
        )
    return {"KEPT": kept, "STREAMED": streamed, "BLOCK_D": block_d, "num_warps": warps, "num_stages": stages}
