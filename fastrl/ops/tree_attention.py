"""Attention over a packed forest, with no dense mask. `fastrl.reference.layers` defines it. Not public."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends, buffers
from fastrl.reference import layers

_LOG2_E = math.log2(math.e)


class TreeAttention:
    """One forest, for all the layers of a pass. Tensors are [T, heads, D], with any stride between tokens."""

    def __init__(self, positions: Tensor, subtree_end: Tensor, backend: str) -> None:
        self.tree, self.backend, self.kernels = (positions, subtree_end), backend, backends.kernels(backend)
        # Triton's kernels sum up the forest block by block, and keep that here.
        self.options: dict[str, Any] = {"summaries": {}} if backend == "triton" else {}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The result, and the log-sum-exp in base 2 that `backward` needs."""
        inputs = [x.float() if self.backend == "cpu" else x for x in (q, k, v)]
        out = buffers.activation(inputs[0], q.shape)
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        if sinks is not None and self.backend == "reference":
            return layers.tree_attention(q, k, v, *self.tree, window, sinks), lse
        self.kernels.tree_attention_forward(*inputs, *self.tree, out, lse, window, **self.options)
        if (
            sinks is not None
        ):  # given the result and the sum that count them, the backward kernels are right too
            keys, lse = lse, torch.logaddexp2(lse, sinks[:, None] * _LOG2_E)
            out.mul_((keys - lse).exp2().T[..., None])
        return out.to(q.dtype), lse

    def backward(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        places: Sequence[Tensor],
        window: int,
        sinks: Tensor | None = None,
    ) -> Tensor | None:
        """Fills `places` with the inputs' gradients, and returns the sinks'.

        `outputs` are `forward`'s, then their gradient.
        """
        (q, k, v), (out, lse, grad_out) = inputs, outputs
        of_sinks = None
        if sinks is not None and self.backend == "reference":
            with torch.enable_grad():
                q, k, v, sinks = leaves = [x.detach().requires_grad_() for x in (q, k, v, sinks)]
                out = layers.tree_attention(q, k, v, *self.tree, window, sinks)
            *grads, of_sinks = torch.autograd.grad(out, leaves, grad_out)
        else:
            grads = [x if x.dtype == q.dtype else q.new_empty(x.shape) for x in places]
            self.kernels.tree_attention_backward(
                q, k, v, *self.tree, out, lse, grad_out, *grads, window, **self.options
            )
            if sinks is not None:
                shares = (sinks[:, None] * _LOG2_E - lse).exp2()
                of_sinks = -(shares.T * (out.float() * grad_out).sum(2)).sum(0)
        for place, grad in zip(places, grads, strict=True):
            if place is not grad:
                place.copy_(grad)
        return of_sinks


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    subtree_end: Tensor,
    window: int,
    backend: str | None = None,
) -> Tensor:
    """The same under autograd."""
    attention = TreeAttention(positions, subtree_end, backends.choose("tree_attention", backend, q))
    return _Attention.apply(*(x.contiguous() for x in (q, k, v)), attention, window)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, attention: TreeAttention, window: int) -> Tensor:
        out, lse = attention.forward(q, k, v, window)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.attention, ctx.window = attention, window
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        places = [torch.empty_like(x) for x in inputs]
        ctx.attention.backward(inputs, (out, lse, grad.contiguous()), places, ctx.window)
        return *places, None, None
