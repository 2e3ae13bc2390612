"""Plain PyTorch behind the signatures of the kernels that the engine and the training layer call directly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrl.reference import delta_net, layers
from fastrl.reference import sample as reference
from fastrl.reference.decoding import delta_step, expert_product, mix_experts, route_rows
from fastrl.reference.experts import grouped_gradient, grouped_product
from fastrl.reference.paged import append_kv, paged_attention, prefill_attention
from fastrl.reference.rounding import narrow

__all__ = [
    "append_kv",
    "delta_step",
    "expert_product",
    "grouped_gradient",
    "grouped_product",
    "mix_experts",
    "narrow",
    "paged_attention",
    "prefill_attention",
    "route_rows",
]


def obstacle(device: str) -> str | None:
    return None


def sample(
    logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor, tokens: Tensor, logp: Tensor
) -> None:
    tokens[:], logp[:] = reference.sample(logits, settings, seeds, counters)


def add_norm_forward(
    x: Tensor, delta: Tensor | None, weight: Tensor, stream: Tensor | None, normed: Tensor, eps: float
) -> None:
    total = x if delta is None else x + delta
    _fill((normed, layers.rms_norm(total, weight, eps)), (stream, total))


def add_norm_backward(
    stream: Tensor,
    weight: Tensor,
    grad_normed: Tensor,
    grad_stream: Tensor,
    grad_x: Tensor,
    grad_delta: Tensor | None,
    normed: Tensor | None,
    grad_weight: Tensor | None,
    eps: float,
) -> None:
    result, of_x, of_weight = _again(partial(layers.rms_norm, eps=eps), grad_normed, stream, weight)
    of_x += grad_stream
    _fill((grad_x, of_x), (grad_delta, of_x), (normed, result), (grad_weight, of_weight))


def norm_rope_forward(
    qkv: Tensor,
    rotation: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    out: Tensor,
    heads: int,
    eps: float,
) -> None:
    out.copy_(layers.norm_rope(qkv, rotation, q_norm, k_norm, heads, eps))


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
    def forward(x: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        return layers.norm_rope(x, rotation, q_gain, k_gain, heads, eps)

    rotated = (qkv.shape[1] + heads) // 2
    _, of_qkv, *of_norms = _again(
        forward, grad[:, :rotated], qkv, *(x for x in (q_norm, k_norm) if x is not None)
    )
    grad[:, :rotated] = of_qkv[:, :rotated]
    if grad_norms is not None:
        torch.stack(of_norms, out=grad_norms)


def swiglu_forward(gate_up: Tensor, y: Tensor, *gating: Any) -> None:
    y.copy_(layers.swiglu(gate_up, layers.Gating(*gating)))


def swiglu_backward(gate_up: Tensor, grad_y: Tensor, grad: Tensor, y: Tensor | None, *gating: Any) -> None:
    forward = partial(layers.swiglu, gating=layers.Gating(*gating))
    _fill(*zip((y, grad), _again(forward, grad_y, gate_up), strict=True))


def tree_conv_forward(x: Tensor, weight: Tensor, ancestors: Tensor, y: Tensor) -> None:
    y.copy_(delta_net.tree_conv(x, weight, ancestors))


def tree_conv_backward(
    x: Tensor, weight: Tensor, ancestors: Tensor, forks: Tensor, grad_y: Tensor, *places: Tensor | None
) -> None:
    _, *grads = _again(partial(delta_net.tree_conv, ancestors=ancestors), grad_y, x, weight)
    _fill(*zip(places, grads, strict=True))


def delta_rule_forward(
    mixed: Tensor, beta: Tensor, decay: Tensor, chunks: Tensor, roots: Tensor, out: Tensor, key_heads: int
) -> None:
    out.copy_(delta_net.delta_rule(mixed, beta, decay, _parents(chunks), key_heads, out.shape[2]))


def delta_rule_backward(
    mixed: Tensor, beta: Tensor, decay: Tensor, chunks: Tensor, roots: Tensor, grad_out: Tensor, *rest: Any
) -> None:
    *places, key_heads = rest
    forward = partial(
        delta_net.delta_rule, parents=_parents(chunks), key_heads=key_heads, size=grad_out.shape[2]
    )
    _fill(*zip(places, _again(forward, grad_out, mixed, beta, decay)[1:], strict=True))


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, y: Tensor, eps: float) -> None:
    y.copy_(delta_net.gated_norm(x, gate, weight, eps))


def gated_norm_backward(x: Tensor, gate: Tensor, weight: Tensor, grad_y: Tensor, *rest: Any) -> None:
    grad_x, grad_gate, y, grad_weight, eps = rest
    results = _again(partial(delta_net.gated_norm, eps=eps), grad_y, x, gate, weight)
    _fill(*zip((y, grad_x, grad_gate, grad_weight), results, strict=True))


def tree_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    out: Tensor,
    lse: Tensor,
    window: int,
) -> None:
    """Leaves `lse` as it is: the backward pass here does not read it."""
    out.copy_(layers.tree_attention(q, k, v, positions, subtree_end, window))


def tree_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, subtree_end: Tensor, *rest: Any
) -> None:
    _, _, grad_out, *places, window = rest
    forward = partial(layers.tree_attention, positions=positions, subtree_end=subtree_end, window=window)
    _, *grads = _again(forward, grad_out, q, k, v)
    _fill(*zip(places, grads, strict=True))


def _parents(chunks: Tensor) -> list[int]:
    table, parents = chunks.tolist(), []
    for first, length, parent, _ in table:
        parents += [-1 if parent < 0 else sum(table[parent][:2]) - 1, *range(first, first + length - 1)]
    return parents


def _again(forward: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The result of `forward`, then the gradient of each input."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = forward(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, upstream)]


def _fill(*pairs: tuple[Tensor | None, Tensor]) -> None:
    for place, values in pairs:
        if place is not None:
            place.copy_(values)
