"""The embedding and the output layer. They read a working copy, and give the parameter its gradient.

With `into_grad` they add to `weight.grad` directly, past that weight's hooks. Autograd would first need the
new gradient as a matrix of its own: the largest block of the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl import ops
from fastrl.models.cpu_head import CpuHead
from fastrl.models.kept import Recall
from fastrl.models.working import wide
from fastrl.ops import backends, buffers
from fastrl.ops import checks as check


def embed(tokens: Tensor, table: Any, working: Tensor, into_grad: bool) -> Tensor:
    """The start of the residual stream, from the module `table`."""
    return _Embedding.apply(tokens, table.weight, working, table.padding_idx, into_grad)


def head_logprobs(
    hidden: Tensor,
    weight: Tensor,
    working: Tensor,
    tokens: Tensor,
    temperature: float,
    softcap: float | None,
    with_entropy: bool,
    into_grad: bool,
    dtype: torch.dtype | None = None,
    recall: Recall | None = None,
) -> list[Tensor]:
    """[logp], or [logp, entropy]. The products are in `dtype`, or else in that of `working`."""
    dtype = dtype or working.dtype
    chosen = backends.choose("linear_logprobs", None, working)
    if chosen == "reference":
        copy = working.to(dtype) + (weight - weight.detach())
        both = ops.linear_logprobs_and_entropy(
            hidden, copy, tokens, temperature=temperature, softcap=softcap, backend=chosen
        )
    else:
        check.token_ids(tokens, len(weight))
        scale = check.inverse_temperature(temperature)
        inputs = (
            hidden,
            weight,
            working,
            tokens.contiguous(),
            scale,
            scale * (softcap or 0.0),
            with_entropy,
            dtype,
        )
        gains = into_grad or recall is not None
        if chosen == "cpu" and (_takes_gradient(weight, gains) or not weight.requires_grad):
            both = CpuHead.apply(*inputs, into_grad, recall)
        else:
            both = _Head.apply(*inputs, into_grad, chosen)
    return list(both[: 1 + with_entropy])


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, working: Tensor, padding: int | None, into_grad: bool
    ) -> Tensor:
        ctx.settings = (tokens, weight, padding, into_grad)
        return functional.embedding(tokens, working).to(wide(working.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight, padding, into_grad = ctx.settings
        if padding is not None:
            grad = grad.masked_fill(tokens[:, None] == padding, 0)
        total = _total(weight, into_grad)
        result = grad.new_zeros(weight.shape) if total is None else total
        # On each device, the one of the two whose sums do not depend on how threads interleave.
        if grad.is_cpu:
            result.index_add_(0, tokens, grad)
        else:
            result.index_put_((tokens,), grad, accumulate=True)
        return None, result if total is None else None, None, None, None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, working: Tensor, tokens: Tensor, *settings: Any
    ) -> Any:
        scale, cap, with_entropy, dtype, _, backend = ctx.settings = settings
        hidden, ctx.weight = hidden.to(dtype), weight
        logp, entropy, stats = (
            hidden.new_empty(len(hidden), *n, dtype=torch.float32) for n in ((), (), (2,))
        )
        run = backends.kernels(backend).linear_logprobs_forward
        run(hidden, working, None, tokens, logp, entropy, stats, scale, cap, with_entropy)
        ctx.save_for_backward(hidden, working, tokens, entropy, stats)
        return logp, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, working, tokens, entropy, stats = ctx.saved_tensors
        scale, cap, with_entropy, _, into_grad, backend = ctx.settings
        per_row = (
            entropy,
            stats,
            grad_logp.contiguous(),
            grad_entropy.contiguous() if with_entropy else None,
        )
        kernel = backends.kernels(backend).linear_logprobs_backward
        of_hidden, learns = stats.new_empty(hidden.shape), ctx.needs_input_grad[1]
        inputs = (hidden, working, None, tokens, *per_row, of_hidden)
        if learns and (total := _total(ctx.weight, into_grad)) is not None:
            kernel(*inputs, total, None, scale, cap, accumulate=True)
            return of_hidden, *[None] * 9
        of_weight = buffers.empty(stats, working.shape, torch.float32) if learns else None
        kernel(*inputs, of_weight, None, scale, cap)
        return of_hidden, of_weight, *[None] * 8


def _takes_gradient(weight: Tensor, into_grad: bool) -> bool:
    return into_grad and weight.dtype == torch.float32 and weight.is_contiguous()


def _total(weight: Tensor, into_grad: bool) -> Tensor | None:
    """The gradient to add to, if there is one that a kernel can."""
    if not _takes_gradient(weight, into_grad):
        return None
    if weight.grad is None and not weight.is_cpu:  # on a CPU, zeros cost more than autograd's sum
        weight.grad = torch.zeros_like(weight)
    return weight.grad
