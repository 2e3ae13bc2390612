"""A model's log-probabilities of the targets of a packed batch."""

import functools

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastrl import ops
from fastrl.models.architecture import Architecture, why_not_native
from fastrl.models.cpu_head import logprobs_into_grad
from fastrl.models.cpu_layer import cpu_layer
from fastrl.models.layer import Tree, portable_layer
from fastrl.models.loading import Model
from fastrl.ops import _checks as check
from fastrl.reference.layers import rms_norm
from fastrl.types import PackedBatch


def packed_logprobs(
    model: Model,
    batch: PackedBatch,
    temperature: float = 1.0,
    with_entropy: bool = False,
    into_grad: bool = False,
) -> list[Tensor]:
    """[logp], or [logp, entropy], shaped like `batch.layout` and 0 past each sequence's last action.

    Differentiable in the parameters of the transformers model, with dropout off for native architectures.
    `into_grad` lets backward add straight to a `.grad` that exists, past any hooks, which saves memory.
    """
    check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
    inputs = (model, batch, temperature, with_entropy)
    live = batch.layout >= 0
    results = _through_transformers(*inputs) if why_not_native(model) else _natively(*inputs, into_grad)
    return [torch.where(live, _take(result, batch.layout.clamp(min=0)), 0.0) for result in results]


def _take(source: Tensor, index: Tensor) -> Tensor:
    """source[index], whose backward on a CPU does not depend on how threads interleave."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape)


def _natively(
    model: Model, batch: PackedBatch, temperature: float, with_entropy: bool, into_grad: bool
) -> tuple[Tensor, ...]:
    shape, body, head = Architecture.of(model), model.model, model.lm_head.weight
    tree = Tree(batch.positions, batch.subtree_end, shape.rotation(batch.positions))
    fused = head.is_cpu and head.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # A tied matrix gets a dense gradient from the output layer anyway; a second one would only cost memory.
    table = body.embed_tokens
    x = functional.embedding(batch.tokens, table.weight, table.padding_idx, sparse=shape.tied and fused)
    for layer, window in zip(body.layers, shape.windows, strict=True):
        run = cpu_layer if fused else portable_layer
        if layer.gradient_checkpointing and torch.is_grad_enabled():
            run = functools.partial(checkpoint, run, use_reentrant=False)
        x = run(x, layer, shape, tree, window)
    x = rms_norm(_take(x, batch.target_rows), body.norm.weight, shape.eps)
    if torch.is_autocast_enabled(x.device.type):
        half = torch.get_autocast_dtype(x.device.type)
        x, head = x.to(half), head.to(half)
    if with_entropy:
        return ops.linear_logprobs_and_entropy(x, head, batch.target_tokens, temperature=temperature)
    if into_grad and fused and head.grad is not None:
        return (logprobs_into_grad(x, head, batch.target_tokens, temperature),)
    return (ops.linear_logprobs(x, head, batch.target_tokens, temperature=temperature),)


def _through_transformers(
    model: Model, batch: PackedBatch, temperature: float, with_entropy: bool
) -> tuple[Tensor, ...]:
    """Any causal model: one right-padded row for each path from a root to a leaf."""
    paths: list[list[int]] = []
    line_of_row = []
    for row, position in enumerate(batch.positions.tolist()):
        if not paths or position < len(paths[-1]):
            paths.append(paths[-1][:position] if paths else [])
        paths[-1].append(row)
        line_of_row.append(len(paths) - 1)
    width, device = max(map(len, paths)), batch.tokens.device
    rows = torch.tensor([path + [-1] * (width - len(path)) for path in paths], device=device)
    # No token sees the padding after it. Masked, it could leave a sliding window with no keys, and so NaN.
    logits = model(input_ids=batch.tokens[rows], attention_mask=torch.ones_like(rows), use_cache=False).logits
    lines = torch.tensor(line_of_row, device=device)[batch.target_rows]
    logits = _take(logits.flatten(0, 1), lines * width + batch.positions[batch.target_rows])
    if with_entropy:
        return ops.logprobs_and_entropy(logits, batch.target_tokens, temperature=temperature)
    return (ops.logprobs(logits, batch.target_tokens, temperature=temperature),)
