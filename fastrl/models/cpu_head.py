"""The output layer on a CPU. With `into_grad` it adds the weight's gradient straight to `weight.grad`.

Logits that the engine has kept are read and not computed, which leaves two of the layer's four products.
"""

from typing import Any

import torch
from torch import Tensor

from fastrl.models.kept import ABSENT, Recall
from fastrl.ops import backends
from fastrl.ops.products import product

SLICE = 1 << 20  # logits at a time
_BLOCK = 384  # classes that the product takes at a time on each thread


class CpuHead(torch.autograd.Function):
    """Returns log-probs and entropies. `dtype` is that of the products."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, working: Tensor, tokens: Tensor, *settings: Any
    ) -> Any:
        scale, cap, with_entropy, dtype, _, recall = ctx.settings = settings
        kernels, hidden, ctx.weight = backends.kernels("cpu"), hidden.to(dtype), weight
        places = torch.full_like(tokens, ABSENT) if recall is None else recall.logit_rows

        def blank(rows: Tensor) -> list[Tensor]:
            return [rows.new_empty(len(rows), *n, dtype=torch.float32) for n in ((), (), (2,))]

        logp, entropy, stats = results = blank(tokens)
        skipping = tokens.masked_fill(places != ABSENT, -100)
        kernels.linear_logprobs_forward(hidden, working, None, skipping, *results, scale, cap, with_entropy)
        step = max(4 * torch.get_num_threads(), SLICE // len(working))
        for rows in filter(len, _where(places != ABSENT).split(step)):
            logits, part = recall.logits(places[rows])[None], blank(rows)
            kernels.logprobs_forward(logits, tokens[rows], *part, scale, cap, with_entropy)
            logp[rows], entropy[rows], stats[rows] = part
        ctx.save_for_backward(working, hidden, tokens, places, entropy, stats)
        return logp, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        working, *by_target = ctx.saved_tensors
        (scale, cap, with_entropy, dtype, into_grad, recall), weight = ctx.settings, ctx.weight
        kernels, live = backends.kernels("cpu"), _where((grad_logp != 0) | (grad_entropy != 0))
        hidden, tokens, places, *per_row = (x[live] for x in (*by_target, grad_logp, grad_entropy))
        per_row[-1] = per_row[-1] if with_entropy else None
        of_live = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        learns, earlier = ctx.needs_input_grad[1], weight.grad if into_grad else None
        of_weight = torch.empty_like(weight) if learns and earlier is None else earlier

        step = _BLOCK * max(torch.get_num_threads(), SLICE // max(1, len(live)) // _BLOCK)
        for first in range(0, len(working), step):
            classes = slice(first, first + step)
            grad = _logits(hidden, working, classes, places, recall)
            local = (tokens - first).clamp(min=-1)  # so that none becomes -100, which skips a row
            kernels.logprobs_backward(grad[None], local, *per_row, grad, scale, cap)
            grad = grad.to(dtype)
            product(grad, working[classes], torch.float32, of_live)
            if learns and of_weight is not None:
                kernels.matmul(
                    grad.T, hidden, None if earlier is None else earlier[classes], of_weight[classes]
                )
        if learns and into_grad:
            weight.grad = of_weight
        of_hidden = of_live.new_zeros(by_target[0].shape).index_copy_(0, live, of_live)
        return of_hidden, None if into_grad else of_weight, *[None] * 8


def _logits(hidden: Tensor, working: Tensor, classes: slice, places: Tensor, recall: Recall | None) -> Tensor:
    missing = _where(places == ABSENT)
    if recall is None or len(missing) == len(places):
        return product(hidden, working[classes].T, torch.float32)
    logits = recall.logits(places.masked_fill(places == ABSENT, places.max()), classes)
    if len(missing):
        logits[missing] = product(hidden[missing], working[classes].T, torch.float32)
    return logits


def _where(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
