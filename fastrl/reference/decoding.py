"""The engine's delta nets and experts, as its GPU kernels compute them. A row is one token."""

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.reference.layers import rms_norm
from fastrl.reference.precision import widen


def delta_step(
    qkv: Tensor,
    conv: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: Tensor,
    positions: Tensor,
    runs: Tensor,
    states: Tensor,
    history: Tensor,
    convolved: Tensor,
    out: Tensor,
    eps: float,
) -> None:
    """Advances the states of a gated delta net over rows of q, k, v, z, b and a. `convolved` is scratch.

    runs[i] is (first row, rows, slot, snapshot rows, snapshot slot): consecutive positions of one sequence,
    or none. A slot has float32 states [value heads, key size, value size] and the convolution's last inputs,
    history [width - 1, channels]. A run from position 0 does not read its slot. After `snapshot rows`, if not
    0, the snapshot slot gets a copy. Rows of `out` that are in no run may get anything.
    """
    (_, heads, key_size, value_size), (channels, width) = states.shape, conv.shape
    for first, count, slot, snapshot_rows, snapshot in (run for run in runs.tolist() if run[1]):
        if positions[first] == 0:
            states[slot], history[slot] = 0, 0
        for row in range(first, first + count):
            x, z, b, a = widen(qkv[row]).split([channels, heads * value_size, heads, heads])
            inputs = torch.cat([history[slot], x[None]])
            history[slot] = inputs[1:width]
            convolved[row] = functional.silu((inputs * conv.T).sum(0))
            qk, v = widen(convolved[row]).split([channels - len(z), len(z)])
            qk = qk.view(2, -1, key_size)
            qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
            q, k = qk.repeat_interleave(heads // qk.shape[1], 1)[..., None]
            state = states[slot] * torch.exp(-a_log.exp() * functional.softplus(a + dt_bias))[:, None, None]
            surprise = b.sigmoid()[:, None] * (v.view(heads, -1) - (state * k).sum(1))
            states[slot] = state + k * surprise[:, None]
            read = (states[slot] * q).sum(1) * key_size**-0.5
            out[row] = rms_norm(read, norm, eps).flatten() * functional.silu(z)
            if row + 1 - first == snapshot_rows:
                states[snapshot], history[snapshot] = states[slot], history[slot]


def route_rows(
    logits: Tensor,
    positions: Tensor,
    chosen: Tensor,
    weights: Tensor,
    order: Tensor,
    counts: Tensor,
    renormalized: bool,
) -> None:
    """Fills chosen[T, k] with each row's likeliest experts, the lowest of equals first, and their weights.

    Row t's choice j is pair t * k + j. order[e, : counts[e]] are the pairs of expert e, in ascending order.
    A row with a negative position is padding: it chooses -1, with weight 0.
    """
    live = positions[:, None] >= 0
    best = logits.float().sort(dim=1, descending=True, stable=True).indices[:, : chosen.shape[1]]
    shares = logits.float().softmax(1).gather(1, best)
    weights.copy_(torch.where(live, shares / shares.sum(1, keepdim=True) if renormalized else shares, 0.0))
    chosen.copy_(torch.where(live, best, -1))
    for expert in range(len(counts)):
        pairs = (chosen.flatten() == expert).nonzero()[:, 0]
        order[expert, : len(pairs)], counts[expert] = pairs, len(pairs)


def expert_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    b: Tensor | None,
    order: Tensor,
    counts: Tensor,
    out: Tensor,
) -> None:
    """out[pair] = x weight[e]^T + bias[e] + low[pair] b[e]^T. x has a row for each pair or for each token."""
    for expert, count in enumerate(counts.tolist()):
        pairs = order[expert, :count].long()
        result = widen(x[pairs // (len(out) // len(x))]) @ widen(weight[expert]).T
        if bias is not None:
            result += bias[expert]
        if low is not None and b is not None:
            result += widen(low[pairs]) @ widen(b[expert]).T
        out[pairs] = result.to(out.dtype)


def mix_experts(results: Tensor, weights: Tensor, shared_gate: Tensor | None, out: Tensor) -> None:
    """The weighted sum of results[T, k, H]. With a gate [T, 1], `out` comes holding the shared expert's."""
    total = (widen(results) * weights[..., None]).sum(1)
    out.copy_(total if shared_gate is None else total + widen(shared_gate).sigmoid() * out)
