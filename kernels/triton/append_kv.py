"""Norms and rotates a token's queries and keys, and files its keys and values in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import narrow


@triton.jit
def _load_pairs(vectors, lower, upper, inside):
    low, high = tl.load(vectors + lower, inside, other=0.0), tl.load(vectors + upper, inside, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_pairs(vectors, lower, upper, low, high, inside):
    tl.store(vectors + lower, narrow(low, vectors.dtype.element_ty), inside)
    tl.store(vectors + upper, narrow(high, vectors.dtype.element_ty), inside)


@triton.jit
def _append_kv_kernel(
    qkv, rotation, positions, slots, q_norm, k_norm, keys, values, q, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    GATES: tl.constexpr, TURNED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """TURNED pairs of a head rotate. Its other elements are paired too, among themselves."""
    HALF: tl.constexpr = D // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    lower, upper = pairs, pairs + HALF
    if TURNED < HALF:
        lower, upper = (
            tl.where(pairs < TURNED, pairs, pairs + TURNED),
            tl.where(pairs < TURNED, pairs + TURNED, upper),
        )
    inside = pairs < HALF
    is_query, is_value = heads < HEADS, (heads >= HEADS + KV_HEADS) & (heads < HEADS + 2 * KV_HEADS)
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    slot = tl.load(slots + token).to(tl.int64)
    live = tl.where(slot >= 0, inside, False)

    qkv += (token * (GATES + HEADS + 2 * KV_HEADS) + heads + tl.minimum(heads, GATES)) * D
    raw_low, raw_high = _load_pairs(qkv, lower, upper, inside & (heads < HEADS + 2 * KV_HEADS))
    low, high = raw_low, raw_high
    if q_norm is not None and k_norm is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        q_low, q_high = _load_pairs(q_norm, lower, upper, inside)
        k_low, k_high = _load_pairs(k_norm, lower, upper, inside)
        low *= shrink * tl.where(is_query, q_low, k_low)
        high *= shrink * tl.where(is_query, q_high, k_high)
    if TURNED > 0:
        rotation += tl.maximum(tl.load(positions + token), 0).to(tl.int64) * 2 * TURNED
        cos, sin = _load_pairs(rotation, pairs, pairs + TURNED, live & (pairs < TURNED))
        cos = tl.where(pairs < TURNED, cos, 1.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    low, high = tl.where(live, low, 0.0), tl.where(live, high, 0.0)

    _store_pairs(q + (token * HEADS + heads) * D, lower, upper, low, high, inside & is_query)
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    place = ((slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE) * D
    _store_pairs(keys + place, lower, upper, low, high, live & is_key)
    _store_pairs(values + place, lower, upper, raw_low, raw_high, live & is_value)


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
    (tokens, heads, head_size), turned = q.shape, rotation.shape[1] // 2
    stored = heads + 2 * keys.shape[1]
    args = (qkv, rotation if turned else None, positions, slots, q_norm, k_norm, keys, values, q, eps)
    sizes = (heads, *keys.shape[1:], qkv.shape[1] - stored, turned, 16, power_of_two(head_size // 2))
    launch(_append_kv_kernel, (tokens, cdiv(stored, 16)), *args, *sizes)
