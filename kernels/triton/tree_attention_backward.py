"""Gradients of attention over a packed tree.

One kernel keeps a block of queries and another a block of keys. Both recompute the weights, so that every sum
has one owner and needs no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.flash import load_vectors, score_rate, store_vectors
from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import LN_2, dot, narrow
from fastrl_triton.tree_blocks import FAR, Summaries, next_key_run, next_query_run, summarise, visible


@triton.jit(do_not_specialize=["length"])
def _query_kernel(
    q, k, v, grad_out, out, grad_q, strides, positions, subtree_end, summary, lse, baselines, length,
    window, rate, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    q_stride, k_stride, v_stride, grad_out_stride, out_stride, grad_q_stride = strides
    head = tl.program_id(0) % HEADS
    first = (tl.cdiv(length, KEPT) - 1 - tl.program_id(0) // HEADS) * KEPT
    k += head // (HEADS // KV_HEADS) * D
    v += head // (HEADS // KV_HEADS) * D
    rows = first + tl.arange(0, KEPT)
    wide_rows, live = rows.to(tl.int64), rows < length
    query = load_vectors(q + wide_rows * q_stride + head * D, live, D, BLOCK_D)
    upstream = load_vectors(grad_out + wide_rows * grad_out_stride + head * D, live, D, BLOCK_D)
    result = load_vectors(out + wide_rows * out_stride + head * D, live, D, BLOCK_D)
    # Softmax's backward subtracts the weighted mean of its upstream gradient, which is out . grad_out.
    baseline = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    tl.store(baselines + head.to(tl.int64) * length + rows, baseline, live)
    log_total = tl.load(lse + head.to(tl.int64) * length + rows, live, other=0.0)
    position = tl.load(positions + rows, live, other=FAR)
    lowest = tl.min(position, 0)

    acc = tl.zeros((KEPT, BLOCK_D), tl.float32)
    cursor, stop = (
        tl.load(summary[3] + first // STREAMED),
        tl.cdiv(tl.minimum(first + KEPT, length), STREAMED),
    )
    while cursor < stop:
        start, cursor = next_key_run(summary, cursor, stop, first, lowest, window)
        for block in range(start, cursor):
            columns = block * STREAMED + tl.arange(0, STREAMED)
            inside = columns < length
            key = load_vectors(k + columns.to(tl.int64) * k_stride, inside, D, BLOCK_D)
            value = load_vectors(v + columns.to(tl.int64) * v_stride, inside, D, BLOCK_D)
            key_end = tl.load(subtree_end + columns, inside, other=0)[None, :]
            key_position = tl.load(positions + columns, inside, other=0)[None, :]
            sees = visible(rows[:, None], position[:, None], columns[None, :], key_position, key_end, window)
            weights = tl.where(sees, tl.exp2(dot(query, tl.trans(key)) * rate - log_total[:, None]), 0.0)
            grad_scores = weights * (dot(upstream, tl.trans(value)) - baseline[:, None])
            acc = dot(narrow(grad_scores, key.dtype), key, acc)
    store_vectors(grad_q + wide_rows * grad_q_stride + head * D, acc * (rate * LN_2), live, D)


@triton.jit(do_not_specialize=["length"])
def _key_kernel(
    q, k, v, grad_out, grad_k, grad_v, strides, positions, subtree_end, summary, lse, baselines, length,
    window, rate, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """`grad_k` and `grad_v` have one head for each query head. Tiles are [keys, queries]."""
    q_stride, k_stride, v_stride, grad_out_stride, grad_k_stride, grad_v_stride = strides
    head, first = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * KEPT
    kv_head = head // (HEADS // KV_HEADS)
    q += head * D
    grad_out += head * D
    lse += head.to(tl.int64) * length
    baselines += head.to(tl.int64) * length
    rows = first + tl.arange(0, KEPT)
    wide_rows, live = rows.to(tl.int64), rows < length
    key = load_vectors(k + wide_rows * k_stride + kv_head * D, live, D, BLOCK_D)
    value = load_vectors(v + wide_rows * v_stride + kv_head * D, live, D, BLOCK_D)
    end = tl.minimum(tl.load(subtree_end + rows, live, other=0), length)
    position = tl.load(positions + rows, live, other=0)
    highest = tl.max(position, 0)

    key_acc, value_acc = tl.zeros((KEPT, BLOCK_D), tl.float32), tl.zeros((KEPT, BLOCK_D), tl.float32)
    cursor, stop = first // STREAMED, tl.cdiv(tl.max(end, 0), STREAMED)
    while cursor < stop:
        start, cursor = next_query_run(summary, cursor, stop, highest, window)
        for block in range(start, cursor):
            columns = block * STREAMED + tl.arange(0, STREAMED)
            inside = columns < length
            query = load_vectors(q + columns.to(tl.int64) * q_stride, inside, D, BLOCK_D)
            upstream = load_vectors(grad_out + columns.to(tl.int64) * grad_out_stride, inside, D, BLOCK_D)
            log_total = tl.load(lse + columns, inside, other=0.0)[None, :]
            baseline = tl.load(baselines + columns, inside, other=0.0)[None, :]
            query_position = tl.load(positions + columns, inside, other=0)[None, :]
            sees = visible(
                columns[None, :], query_position, rows[:, None], position[:, None], end[:, None], window
            )
            weights = tl.where(sees, tl.exp2(dot(key, tl.trans(query)) * rate - log_total), 0.0)
            value_acc = dot(narrow(weights, upstream.dtype), upstream, value_acc)
            grad_scores = weights * (dot(value, tl.trans(upstream)) - baseline)
            key_acc = dot(narrow(grad_scores, query.dtype), query, key_acc)
    store_vectors(grad_k + wide_rows * grad_k_stride + head * D, key_acc * (rate * LN_2), live, D)
    store_vectors(grad_v + wide_rows * grad_v_stride + head * D, value_acc, live, D)


def tree_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    window: int,
    summaries: Summaries | None = None,
) -> None:
    """Arguments are as in `tree_attention_forward`. Each gradient has its own token stride too."""
    (length, heads, head_size), kv_heads = q.shape, k.shape[1]
    if length == 0:
        return
    tile = _tiling(q)
    tree = (positions, subtree_end, summarise(positions, subtree_end, tile["STREAMED"], summaries))
    sizes = (length, window or None, score_rate(head_size), heads, kv_heads, head_size)
    baselines = torch.empty_like(lse)
    # A prompt's keys are seen by its whole group. One program for all their query heads would run on alone
    # long after the rest, so each query head gets its own, and the results are summed afterwards.
    per_head = (grad_k, grad_v) if heads == kv_heads else (q.new_empty(q.shape), q.new_empty(q.shape))
    for kernel, own in ((_query_kernel, (out, grad_q)), (_key_kernel, per_head)):
        tensors = (q, k, v, grad_out, *own)
        args = (*tensors, tuple(x.stride(0) for x in tensors), *tree, lse, baselines, *sizes)
        launch(kernel, (cdiv(length, tile["KEPT"]) * heads,), *args, **tile)
    if heads != kv_heads:
        for parts, grad in zip(per_head, (grad_k, grad_v), strict=True):
            torch.sum(parts.unflatten(1, (kv_heads, -1)), 2, out=grad)


def _tiling(q: Tensor) -> dict[str, int]:
    """The largest tiles that fit in 99 KB of shared memory and in the registers."""
    block_d = power_of_two(q.shape[2], 16)
    if q.dtype == torch.float32:
        kept, streamed, warps, stages = (32, 32, 8, 2) if block_d <= 64 else (16, 16, 8, 1)
    else:
        kept, streamed, warps, stages = {128: (64, 32, 4, 3), 256: (32, 32, 8, 1)}.get(
            block_d, (128, 32, 8, 3)
        )
    return {"KEPT": kept, "STREAMED": streamed, "BLOCK_D": block_d, "num_warps": warps, "num_stages": stages}
