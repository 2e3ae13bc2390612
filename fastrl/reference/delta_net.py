"""The parts of a gated delta net, on packed tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.reference.layers import rms_norm
from fastrl.reference.precision import widen


def tree_conv(x: Tensor, weight: Tensor, ancestors: Tensor) -> Tensor:
    """SiLU of a depthwise convolution. Tap j of weight[width, C] reads row ancestors[t, j], or 0 at -1."""
    padded = functional.pad(widen(x), (0, 0, 0, 1))
    return functional.silu((padded[ancestors.long()] * weight).sum(1)).to(x.dtype)


def delta_rule(
    mixed: Tensor, beta: Tensor, decay: Tensor, parents: list[int], key_heads: int, size: int
) -> Tensor:
    """[T, heads, size], a row at a time. Each row goes on from its parent's state, or from 0 if that is -1.

    A row of `mixed` holds queries, keys and values. `beta` and `decay`, a logarithm, are [T, heads].
    """
    heads = beta.shape[1]
    v = widen(mixed[:, -heads * size :]).unflatten(1, (heads, size))
    qk = widen(mixed[:, : -heads * size]).unflatten(1, (2, key_heads, -1))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // key_heads, 2).unbind(1)
    last_child = {parent: row for row, parent in enumerate(parents)}
    states, results = {-1: v.new_zeros(heads, k.shape[2], size)}, []
    rows = zip(parents, q[:, :, None], k[:, :, None], v[:, :, None], beta, decay.exp(), strict=True)
    for row, (parent, query, key, value, rate, kept) in enumerate(rows):
        state = (states.pop(parent) if last_child[parent] == row else states[parent]) * kept[:, None, None]
        state = state + key.mT * (rate[:, None, None] * (value - key @ state))
        results.append((query @ state)[:, 0])
        if row in last_child:
            states[row] = state
    return (torch.stack(results) * k.shape[2] ** -0.5).to(mixed.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(widen(x), weight, eps) * functional.silu(widen(gate)).view_as(x)).to(x.dtype)
