"""The parts of a decoder layer, on packed tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.reference.precision import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def rope(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotates x[T, heads, D]; rotation[T, D] holds each token's cosines, then its sines."""
    cos, sin = rotation[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, subtree_end: Tensor, window: int = 0
) -> Tensor:
    """q[T, heads, D] on k and v [T, kv_heads, D]. Query i sees key j when j <= i < subtree_end[j].

    With a `window`, j must also lie fewer than that many positions back.
    """
    index = torch.arange(len(q), device=q.device)
    sees = (index <= index[:, None]) & (index[:, None] < subtree_end)
    if window:
        sees &= positions[:, None] - positions < window
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)[0].transpose(0, 1)
