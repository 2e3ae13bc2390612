"""Attention over a paged cache. One layer's keys and values are each [pages, kv_heads, PAGE_SIZE, D].

A row is one token. Rows with a negative slot or position only pad the batch to a captured size.
"""

import torch
from torch import Tensor

from fastrl.reference.layers import rms_norm, rope
from fastrl.reference.precision import widen

PAGE_SIZE = 16
MAX_GROUP_ROWS = 16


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
    `rotation` [positions, D] and the norm weights [D] are float32.
    """
    new_q, new_k, new_v = widen(qkv).split([q.shape[1], keys.shape[1], keys.shape[1]], dim=1)
    if q_norm is not None and k_norm is not None:
        new_q, new_k = rms_norm(new_q, q_norm, eps), rms_norm(new_k, k_norm, eps)
    angles = rotation[positions.clamp(min=0)]
    live = slots >= 0
    q.copy_(torch.where(live[:, None, None], rope(new_q, angles), 0.0))
    page, offset = slots[live] // PAGE_SIZE, slots[live] % PAGE_SIZE
    keys[page, :, offset] = rope(new_k, angles)[live].to(keys.dtype)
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
) -> None:
    """Row t attends to positions 0 .. positions[t] (the last `window`, if not 0) of page_table[sequences[t]].

    Other slots and later table entries may hold anything. Padding rows give zeros.

    `groups` and `shared_pages` change no result; they tell kernels what to read once. groups[g] is (first
    row, row count), with a count from 0 (unused) to MAX_GROUP_ROWS. The rows of a group have the same
    shared_pages[t], and that many leading pages in common, all full and wholly at or before each row's
    position. A row in no group has 0. Either one sequence's rows or one prompt's samples can form a group.
    """
    repeat = q.shape[1] // keys.shape[1]
    out.zero_()
    for row, (sequence, position) in enumerate(zip(sequences.tolist(), positions.tolist(), strict=True)):
        if position < 0:
            continue
        seen = torch.arange(max(0, position + 1 - window) if window else 0, position + 1, device=q.device)
        page, offset = page_table[sequence, seen // PAGE_SIZE], seen % PAGE_SIZE
        k, v = (widen(cache[page, :, offset]).repeat_interleave(repeat, 1) for cache in (keys, values))
        weights = (torch.einsum("hd,nhd->hn", widen(q[row]), k) * q.shape[2] ** -0.5).softmax(1)
        out[row] = torch.einsum("hn,nhd->hd", weights, v)
