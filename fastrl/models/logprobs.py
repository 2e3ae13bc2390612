"""A model's log-probabilities of the targets of a packed batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl import ops
from fastrl.models.architecture import why_not_native
from fastrl.models.cpu_head import logprobs_into_grad
from fastrl.models.hidden import as_rows, laid_out, packed_hidden, runs_fused, take
from fastrl.models.loading import Model
from fastrl.ops import _checks as check
from fastrl.types import PackedBatch

# Not native, but their logits too are just a product with the last hidden state, and so need never exist.
PLAIN_HEADS = ("GPT2LMHeadModel",)


def packed_logprobs(
    model: Model,
    batch: PackedBatch,
    temperature: float = 1.0,
    with_entropy: bool = False,
    into_grad: bool = False,
    value_head: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """[logp], then entropy and values if asked for, shaped like `batch.layout` and 0 past the last action.

    Differentiable in the parameters of the transformers model, with dropout off for native architectures.
    `into_grad` lets backward add straight to a `.grad` that exists, past any hooks, which saves memory.
    """
    if _has_plain_head(model):
        hidden = packed_hidden(model, batch)
        results = _from_hidden(hidden, model.lm_head.weight, batch, temperature, with_entropy, into_grad)
    else:
        check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
        inputs, index = as_rows(batch)
        output = model(**inputs, output_hidden_states=value_head is not None)
        logits, tokens = take(output.logits.flatten(0, 1), index), batch.target_tokens
        if with_entropy:
            results = [*ops.logprobs_and_entropy(logits, tokens, temperature=temperature)]
        else:
            results = [ops.logprobs(logits, tokens, temperature=temperature)]
        if value_head is not None:
            hidden = take(output.hidden_states[-1].flatten(0, 1), index)
    if value_head is not None:
        results.append(value_head(hidden))
    return [laid_out(result, batch) for result in results]


def _has_plain_head(model: Model) -> bool:
    known = type(model).__name__ in PLAIN_HEADS and type(model.lm_head) is torch.nn.Linear
    return known or not why_not_native(model)


def _from_hidden(
    x: Tensor, head: Tensor, batch: PackedBatch, temperature: float, with_entropy: bool, into_grad: bool
) -> list[Tensor]:
    if torch.is_autocast_enabled(x.device.type):
        half = torch.get_autocast_dtype(x.device.type)
        x, head = x.to(half), head.to(half)
    if with_entropy:
        return [*ops.linear_logprobs_and_entropy(x, head, batch.target_tokens, temperature=temperature)]
    if into_grad and runs_fused(head) and head.grad is not None:
        return [logprobs_into_grad(x, head, batch.target_tokens, temperature)]
    return [ops.linear_logprobs(x, head, batch.target_tokens, temperature=temperature)]
