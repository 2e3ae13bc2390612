"""Each query and key head's RMS norm, if the model has one, and then RoPE. A row of a tile is one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, multiprocessors, power_of_two
from fastrl_triton.numerics import narrow

_PROGRAMS = 4  # for each SM, when each keeps sums for the weights' gradients


@triton.jit
def _heads(first, count, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    """Whether each row exists and is a query, and where it starts in qkv, in the result, and its token."""
    rows = (first + tl.arange(0, ROWS))[:, None]
    token, head = (rows // (HEADS + KV_HEADS)).to(tl.int64), rows % (HEADS + KV_HEADS)
    return (
        rows < count,
        head < HEADS,
        (token * (HEADS + 2 * KV_HEADS) + head) * D,
        rows.to(tl.int64) * D,
        token,
    )


@triton.jit
def _halves(D: tl.constexpr, R: tl.constexpr, BLOCK: tl.constexpr):
    """A head's dimensions in pairs, and which pairs exist. Those past the first R do not turn."""
    dims = tl.arange(0, BLOCK)[None, :]
    if R == D:
        low, high = dims, dims + D // 2
    else:
        low, high = dims + tl.where(dims < R // 2, 0, R // 2), dims + tl.where(dims < R // 2, R // 2, D // 2)
    return low, high, dims < D // 2


@triton.jit
def _load_halves(starts, live, D: tl.constexpr, R: tl.constexpr, BLOCK: tl.constexpr):
    low, high, exists = _halves(D, R, BLOCK)
    inside = live & exists
    return tl.load(starts + low, inside, other=0.0).to(tl.float32), tl.load(
        starts + high, inside, other=0.0
    ).to(tl.float32)


@triton.jit
def _store_halves(starts, low, high, live, D: tl.constexpr, R: tl.constexpr):
    at_low, at_high, exists = _halves(D, R, low.shape[1])
    tl.store(starts + at_low, narrow(low, starts.dtype.element_ty), live & exists)
    tl.store(starts + at_high, narrow(high, starts.dtype.element_ty), live & exists)


@triton.jit
def _angles(rotation, token, live, R: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)[None, :]
    at, turns = rotation + token * R + dims, live & (dims < R // 2)
    return tl.load(at, turns, other=1.0), tl.load(at + R // 2, turns, other=0.0)


@triton.jit
def _gains(q_norm, k_norm, is_query, D: tl.constexpr, R: tl.constexpr, BLOCK: tl.constexpr):
    q_low, q_high = _load_halves(q_norm, True, D, R, BLOCK)
    k_low, k_high = _load_halves(k_norm, True, D, R, BLOCK)
    return tl.where(is_query, q_low, k_low), tl.where(is_query, q_high, k_high)


@triton.jit(do_not_specialize=["count"])
def _forward_kernel(
    qkv, rotation, q_norm, k_norm, out, count, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    live, is_query, source, target, token = _heads(tl.program_id(0) * ROWS, count, HEADS, KV_HEADS, D, ROWS)
    low, high = _load_halves(qkv + source, live, D, R, BLOCK)
    cos, sin = _angles(rotation, token, live, R, BLOCK)
    if q_norm is not None:
        low_gain, high_gain = _gains(q_norm, k_norm, is_query, D, R, BLOCK)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None]
        low, high = low * scale * low_gain, high * scale * high_gain
    _store_halves(out + target, low * cos - high * sin, high * cos + low * sin, live, D, R)


@triton.jit(do_not_specialize=["count"])
def _backward_kernel(
    qkv, rotation, q_norm, k_norm, grad, sums, count, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    q_low, q_high = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    k_low, k_high = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        live, is_query, source, _, token = _heads(first, count, HEADS, KV_HEADS, D, ROWS)
        low, high = _load_halves(grad + source, live, D, R, BLOCK)
        cos, sin = _angles(rotation, token, live, R, BLOCK)
        low, high = low * cos + high * sin, high * cos - low * sin
        if q_norm is not None:
            x_low, x_high = _load_halves(qkv + source, live, D, R, BLOCK)
            scale = tl.where(
                live, tl.rsqrt(tl.sum(x_low * x_low + x_high * x_high, 1) / D + eps)[:, None], 0.0
            )
            x_low, x_high = x_low * scale, x_high * scale
            if sums is not None:
                q_low += tl.where(is_query, low * x_low, 0.0)
                q_high += tl.where(is_query, high * x_high, 0.0)
                k_low += tl.where(is_query, 0.0, low * x_low)
                k_high += tl.where(is_query, 0.0, high * x_high)
            low_gain, high_gain = _gains(q_norm, k_norm, is_query, D, R, BLOCK)
            low, high = low * low_gain, high * high_gain
            along = (tl.sum(low * x_low + high * x_high, 1) / D)[:, None]
            low, high = (low - x_low * along) * scale, (high - x_high * along) * scale
        _store_halves(grad + source, low, high, live, D, R)
    if sums is not None:
        sums += tl.program_id(0) * 2 * D
        _store_halves(sums, tl.sum(q_low, 0)[None, :], tl.sum(q_high, 0)[None, :], True, D, R)
        _store_halves(sums + D, tl.sum(k_low, 0)[None, :], tl.sum(k_high, 0)[None, :], True, D, R)


def norm_rope_forward(
    qkv: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    out: Tensor,
    heads: int,
    eps: float,
) -> None:
    count, tile = _tiling(qkv, rotation, heads)
    launch(
        _forward_kernel, (cdiv(count, tile["ROWS"]),), qkv, rotation, q_norm, k_norm, out, count, eps, **tile
    )


def norm_rope_backward(
    qkv: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    grad: Tensor,
    grad_norms: Tensor | None,
    heads: int,
    eps: float,
) -> None:
    count, tile = _tiling(qkv, rotation, heads)
    programs, sums = cdiv(count, tile["ROWS"]), None
    if grad_norms is not None:
        programs = min(programs, _PROGRAMS * multiprocessors(qkv.device))
        sums = grad_norms.new_empty(programs, *grad_norms.shape)
    launch(_backward_kernel, (programs,), qkv, rotation, q_norm, k_norm, grad, sums, count, eps, **tile)
    if sums is not None:
        torch.sum(sums, 0, out=grad_norms)


def _tiling(qkv: Tensor, rotation: Tensor, heads: int) -> tuple[int, dict[str, int]]:
    """How many heads are rotated, and tiles in which a thread has eight values of each half."""
    length, kv_heads, head_size = len(qkv), (qkv.shape[1] - heads) // 2, qkv.shape[2]
    block = power_of_two(head_size // 2)
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "D": head_size, "R": rotation.shape[1]}
    return length * (heads + kv_heads), sizes | {
        "ROWS": max(1, 1024 // block),
        "BLOCK": block,
        "num_warps": 4,
    }
