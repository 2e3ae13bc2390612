"""Attention over a packed forest, with no dense mask. `fastrl.reference.layers` defines it. Not public."""

from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends
from fastrl.ops._library import define
from fastrl.reference import layers as reference


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    window: int,
    backend: str | None = None,
) -> Tensor:
    chosen = backends.choose("tree_attention", backend, q)
    if chosen == "reference":
        return reference.tree_attention(q, k, v, positions, subtree_end, window)
    dtype = torch.float32 if chosen == "cpu" else q.dtype
    heads = (x.to(dtype).contiguous() for x in (q, k, v))
    return _forward_op(*heads, positions, subtree_end, window, chosen)[0].to(q.dtype)


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, subtree_end: Tensor, window: int, backend: str
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q)
    kernels: Any = backends.kernels(backend)
    kernels.tree_attention_forward(q, k, v, positions, subtree_end, *outputs, window)
    return outputs


def _gradient_buffers(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    window: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _gradient_buffers(q, k, v)
    kernels: Any = backends.kernels(backend)
    kernels.tree_attention_backward(
        q, k, v, positions, subtree_end, out, lse, grad_out.contiguous(), *grads, window
    )
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.window, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients_op(*ctx.saved_tensors, grad_out, ctx.window, ctx.backend), *[None] * 4


_forward_op = define("tree_attention", _forward, _outputs, _save, _backward)
_gradients_op = define("tree_attention_backward", _gradients, _gradient_buffers)
