"""A model's last hidden states at the targets of a packed batch."""

import functools

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastrl.models.architecture import Architecture, why_not_native
from fastrl.models.cpu_layer import cpu_layer, frugal_cpu_layer
from fastrl.models.layer import Tree, portable_layer
from fastrl.models.loading import Model
from fastrl.ops import _checks as check
from fastrl.reference.layers import rms_norm
from fastrl.types import PackedBatch


def packed_hidden(model: Model, batch: PackedBatch) -> Tensor:
    """[targets, width]: what the output layer reads. Differentiable; `laid_out` sorts it by episode."""
    check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
    if not why_not_native(model):
        return _natively(model, batch)
    inputs, index = as_rows(batch)
    return take(model.base_model(**inputs).last_hidden_state.flatten(0, 1), index)


def laid_out(values: Tensor, batch: PackedBatch) -> Tensor:
    """One value for each target, as [episode, action], with 0 past an episode's last action."""
    return torch.where(batch.layout >= 0, take(values, batch.layout.clamp(min=0)), 0.0)


def take(source: Tensor, index: Tensor) -> Tensor:
    """source[index], whose backward on a CPU does not depend on how threads interleave."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape)


def runs_fused(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _natively(model: Model, batch: PackedBatch) -> Tensor:
    shape, body, fused = Architecture.of(model), model.model, runs_fused(model.lm_head.weight)
    tree = Tree(batch.positions, batch.subtree_end, shape.rotation(batch.positions))
    # A tied matrix gets a dense gradient from the output layer anyway; a second one would only cost memory.
    table = body.embed_tokens
    x = functional.embedding(batch.tokens, table.weight, table.padding_idx, sparse=shape.tied and fused)
    for layer, window in zip(body.layers, shape.windows, strict=True):
        run = cpu_layer if fused else portable_layer
        if layer.gradient_checkpointing and torch.is_grad_enabled():
            run = functools.partial(checkpoint, frugal_cpu_layer if fused else run, use_reentrant=False)
        if hasattr(layer, "with_weights"):  # it is sharded, and has them whole only within this call
            run = functools.partial(layer.with_weights, run)
        x = run(x, layer, shape, tree, window)
    return rms_norm(take(x, batch.target_rows), body.norm.weight, shape.eps)


def as_rows(batch: PackedBatch) -> tuple[dict[str, Tensor | bool], Tensor]:
    """For any causal model: a right-padded row for each path from a root to a leaf.

    Returns the model's arguments, and where the targets' hidden states are among all rows end to end.
    """
    paths: list[list[int]] = []
    line_of_row = []
    for row, position in enumerate(batch.positions.tolist()):
        if not paths or position < len(paths[-1]):
            paths.append(paths[-1][:position] if paths else [])
        paths[-1].append(row)
        line_of_row.append(len(paths) - 1)
    width, device = max(map(len, paths)), batch.tokens.device
    rows = torch.tensor([path + [-1] * (width - len(path)) for path in paths], device=device)
    lines = torch.tensor(line_of_row, device=device)[batch.target_rows]
    index = lines * width + batch.positions[batch.target_rows]
    # No token sees the padding after it. Masked, it could leave a sliding window with no keys, and so NaN.
    return {
        "input_ids": batch.tokens[rows],
        "attention_mask": torch.ones_like(rows),
        "use_cache": False,
    }, index
