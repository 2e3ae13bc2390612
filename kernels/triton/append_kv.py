"""Norms and rotates a token's queries and keys, and files its keys and values in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import narrow


@triton.jit
def _load_halves(vectors, inside, HALF: tl.constexpr):
    low, high = tl.load(vectors, inside, other=0.0), tl.load(vectors + HALF, inside, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_halves(vectors, low, high, inside, HALF: tl.constexpr):
    tl.store(vectors, narrow(low, vectors.dtype.element_ty), inside)
    tl.store(vectors + HALF, narrow(high, vectors.dtype.element_ty), inside)


@triton.jit
def _append_kv_kernel(
    qkv, rotation, positions, slots, q_norm, k_norm, keys, values, q, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = D // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside = dims < HALF
    is_query, is_value = heads < HEADS, (heads >= HEADS + KV_HEADS) & (heads < HEADS + 2 * KV_HEADS)
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    slot = tl.load(slots + token).to(tl.int64)
    live = tl.where(slot >= 0, inside, False)

    qkv += (token * (HEADS + 2 * KV_HEADS) + heads) * D + dims
    raw_low, raw_high = _load_halves(qkv, inside & (heads < HEADS + 2 * KV_HEADS), HALF)
    low, high = raw_low, raw_high
    if q_norm is not None and k_norm is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        q_low, q_high = _load_halves(q_norm + dims, inside, HALF)
        k_low, k_high = _load_halves(k_norm + dims, inside, HALF)
        low *= shrink * tl.where(is_query, q_low, k_low)
        high *= shrink * tl.where(is_query, q_high, k_high)
    position = tl.maximum(tl.load(positions + token), 0).to(tl.int64)
    cos, sin = _load_halves(rotation + position * D + dims, live, HALF)
    low, high = tl.where(live, low * cos - high * sin, 0.0), tl.where(live, high * cos + low * sin, 0.0)

    _store_halves(q + (token * HEADS + heads) * D + dims, low, high, inside & is_query, HALF)
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    place = ((slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE) * D + dims
    _store_halves(keys + place, low, high, live & is_key, HALF)
    _store_halves(values + place, raw_low, raw_high, live & is_value, HALF)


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
    tokens, all_heads, head_size = qkv.shape
    args = (
        qkv,
        rotation,
        positions,
        slots,
        q_norm,
        k_norm,
        keys,
        values,
        q,
        eps,
        q.shape[1],
        *keys.shape[1:],
    )
    launch(_append_kv_kernel, (tokens, cdiv(all_heads, 16)), *args, 16, power_of_two(head_size // 2))
