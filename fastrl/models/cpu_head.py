"""The output layer on a CPU, for a weight that already has a gradient to add to.

Autograd would first need the new gradient as a matrix of its own: the largest block of the backward pass.
Adding to `weight.grad` directly bypasses that weight's hooks, so this suits only a caller that has none.
"""

from typing import Any

import torch
from torch import Tensor

from fastrl.ops import _linear_logprobs, backends

SLICE = 1 << 21  # floats of the gradient at a time


def logprobs_into_grad(hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return _Head.apply(hidden, weight, tokens.contiguous(), 1 / temperature)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, scale: float) -> Tensor:
        logp, entropy, stats = _linear_logprobs._forward(
            hidden, weight, None, tokens, scale, 0.0, False, "cpu"
        )
        ctx.save_for_backward(hidden, weight, tokens, entropy, stats)
        ctx.total, ctx.scale = weight.grad, scale
        return logp

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, entropy, stats = ctx.saved_tensors
        run, grad_logp = backends.kernels("cpu").linear_logprobs_backward, grad_logp.contiguous()
        # The kernel splits classes between threads in tiles of 384.
        tile = 384 * torch.get_num_threads()
        classes = max(1, SLICE // weight.shape[1] // tile) * tile
        grad_hidden, of_hidden = hidden.new_zeros(hidden.shape), hidden.new_empty(hidden.shape)
        of_weight = hidden.new_empty(min(classes, len(weight)), weight.shape[1])
        for first in range(0, len(weight), classes):
            part = weight[first : first + classes]
            local = (tokens - first).clamp(min=-1)  # so that none becomes -100, which skips a row
            grads = (of_hidden, of_weight[: len(part)], None)
            run(hidden, part, None, local, entropy, stats, grad_logp, None, *grads, ctx.scale, 0.0)
            grad_hidden += of_hidden
            ctx.total[first : first + classes] += of_weight[: len(part)]
        return grad_hidden, None, None, None
