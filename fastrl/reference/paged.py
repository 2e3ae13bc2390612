"""Attention over a paged cache. One layer's keys and values are each [pages, kv_heads, PAGE_SIZE, D].

A row is one token. Rows with a negative slot or position only pad the batch to a captured size.
"""

import torch
from torch import Tensor

from fastrl.reference.layers import rms_norm, rope
from fastrl.reference.precision import widen

PAGE_SIZE = 16
MAX_GROUP_ROWS = 16
MAX_TILE_ROWS = 64


def append_kv(
    qkv: Tensor,
    rotation: Tensor,
    positions: Tensor,
    slots: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    keys: Tensor,
    values: Tensor,
    q: Tensor,
    eps: float,
) -> None:
    """Norms and rotates the queries and keys of qkv[T, heads + 2 * kv_heads, D], and stores all three.

    Queries go to q[T, heads, D] (zeros for padding), keys and values to slot page * PAGE_SIZE + offset.
    `rotation` [positions, R] turns the first R <= D dimensions. It and the norm weights [D] are float32.
    If qkv has twice the query heads, each is followed by its gate, which is left alone.
    """
    new_q, new_k, new_v = widen(qkv).tensor_split([-2 * keys.shape[1], -keys.shape[1]], dim=1)
    new_q = new_q[:, :: new_q.shape[1] // q.shape[1]]
    if q_norm is not None and k_norm is not None:
        new_q, new_k = rms_norm(new_q, q_norm, eps), rms_norm(new_k, k_norm, eps)
    angles = rotation[positions.clamp(min=0)]
    live, new_q, new_k = slots >= 0, rope(new_q, angles), rope(new_k, angles)
    q.copy_(torch.where(live[:, None, None], new_q, 0.0))
    page, offset = slots[live] // PAGE_SIZE, slots[live] % PAGE_SIZE
    keys[page, :, offset] = new_k[live].to(keys.dtype)
    values[page, :, offset] = new_v[live].to(values.dtype)


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    shared_pages: Tensor,
    groups: Tensor,
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Row t attends to positions 0 .. positions[t] (the last `window`, if not 0) of page_table[sequences[t]].

    Other slots and later table entries may hold anything, and the table's lines may overlap. Padding rows
    give zeros. Scores are scaled by `scale`, or by 1 / sqrt(D). Head h adds exp(sinks[h]) to their sum.

    `groups` and `shared_pages` change no result; they tell kernels what to read once. groups[g] is (first
    row, row count), with a count from 0 (unused) to MAX_GROUP_ROWS. The rows of a group have the same
    shared_pages[t], and that many leading pages in common, all full and wholly at or before each row's
    position. A row in no group has 0. Either one sequence's rows or one prompt's samples can form a group.
    """
    out.zero_()
    rows = (positions >= 0).nonzero()[:, 0].tolist()
    _attend(q, keys, values, page_table, sequences, positions, rows, out, window, scale, sinks)


def prefill_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    tiles: Tensor,
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """The same for just the rows of `tiles`; the rest of `out` stays as it is.

    tiles[i] is (first row, row count), with a count from 0 (unused) to MAX_TILE_ROWS. The rows of a tile are
    consecutive positions of one sequence.
    """
    rows = [row for first, count in tiles.tolist() for row in range(first, first + count)]
    _attend(q, keys, values, page_table, sequences, positions, rows, out, window, scale, sinks)


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    rows: list[int],
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    repeat = q.shape[1] // keys.shape[1]
    for row, sequence, position in zip(rows, sequences[rows].tolist(), positions[rows].tolist(), strict=True):
        seen = torch.arange(max(0, position + 1 - window) if window else 0, position + 1, device=q.device)
        page, offset = page_table[sequence, seen // PAGE_SIZE], seen % PAGE_SIZE
        k, v = (widen(cache[page, :, offset]).repeat_interleave(repeat, 1) for cache in (keys, values))
        scores = torch.einsum("hd,nhd->hn", widen(q[row]), k) * (
            q.shape[2] ** -0.5 if scale is None else scale
        )
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None]], 1)
        weights = scores.softmax(1)[:, : len(seen)]
        out[row] = torch.einsum("hn,nhd->hd", weights, v)
