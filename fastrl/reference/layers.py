"""The parts of a decoder layer, on packed tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.reference.precision import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


class Gating(NamedTuple):
    """g sigmoid(slope g + cubic g^3) (u + shift), which is SwiGLU by default. A `limit` other than 0 first
    caps g, and keeps u within that of 0. Gates come before all their partners, or alternate with them."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0
    shift: float = 0.0
    interleaved: bool = False


def swiglu(gate_up: Tensor, gating: Gating = Gating()) -> Tensor:  # noqa: B008
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if gating.interleaved else gate_up.chunk(2, -1)
    if gating == Gating():
        return functional.silu(gate) * up
    gate, up = widen(gate), widen(up)
    if gating.limit:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    opening = (gate * (gating.slope + gating.cubic * gate * gate)).sigmoid()
    return (gate * opening * (up + gating.shift)).to(gate_up.dtype)


def rope(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotates the first R of x[T, heads, D]; rotation[T, R] holds each token's cosines, then its sines."""
    cos, sin = rotation[:, None].chunk(2, -1)
    low, high = x[..., : rotation.shape[1]].chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., rotation.shape[1] :]], -1).to(
        x.dtype
    )


def norm_rope(
    qkv: Tensor, rotation: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, heads: int, eps: float
) -> Tensor:
    """The query and key heads of qkv[T, heads + 2 * kv_heads, D]: normed, given weights, and rotated."""
    x = widen(qkv[:, : (qkv.shape[1] + heads) // 2])
    if q_norm is not None and k_norm is not None:
        x = torch.cat([rms_norm(x[:, :heads], q_norm, eps), rms_norm(x[:, heads:], k_norm, eps)], 1)
    return rope(x, rotation).to(qkv.dtype)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """q[T, heads, D] on k and v [T, kv_heads, D]. Query i sees key j when j <= i < subtree_end[j].

    With a `window`, j must also lie fewer than that many positions back. `sinks` [heads] are the scores of
    one more key, which every query sees and whose value is 0.
    """
    index = torch.arange(len(q), device=q.device)
    sees = (index <= index[:, None]) & (index[:, None] < subtree_end)
    if window:
        sees &= positions[:, None] - positions < window
    if sinks is not None:
        k, v = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        scores = q.new_zeros(q.shape[1], *sees.shape).masked_fill(~sees, -torch.inf)
        sees = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, len(q), 1)], 2)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)[0].transpose(0, 1)
