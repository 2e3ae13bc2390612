"""Log-probabilities of TRL's padded rows, from one packed pass in which equal prompts appear once."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastrl import ops
from fastrl.models.architecture import Architecture
from fastrl.models.cpu_layer import cpu_layer
from fastrl.models.layer import Tree, portable_layer
from fastrl.models.loading import Model
from fastrl.models.packing import pack
from fastrl.reference.layers import rms_norm
from fastrl.types import PackedBatch, Trajectory, Turn


def as_trajectories(input_ids: Tensor, attention_mask: Tensor, width: int) -> list[Trajectory]:
    """One for each row, whose last `width` columns are its completion.

    Empty if there is nothing to score, or if a row's padding is not all at its two ends.
    """
    prompt_mask, completion_mask = attention_mask.int().tensor_split([input_ids.shape[1] - width], 1)
    has_gaps = (prompt_mask.diff() < 0).any() or (completion_mask.diff() > 0).any()
    if has_gaps or not completion_mask.any() or not prompt_mask.any(1).all():
        return []
    edge = prompt_mask.shape[1]
    groups: dict[tuple[int, ...], int] = {}
    trajectories = []
    for row, before, after in zip(
        input_ids.tolist(), prompt_mask.sum(1).tolist(), completion_mask.sum(1).tolist(), strict=True
    ):
        ids = row[edge - before : edge + after]
        group = groups.setdefault(tuple(ids[:before]), len(groups))
        trajectories.append(Trajectory(ids, [Turn(before, len(ids), None)], [], group))
    return trajectories


def score(
    model: Model,
    trajectories: list[Trajectory],
    width: int,
    max_tokens: int,
    temperature: float,
    with_entropy: bool,
) -> list[Tensor]:
    """[logp], or [logp, entropy], each [trajectories, width] and 0 past the end of a completion."""
    shape = (len(trajectories), width)
    results = [torch.zeros(shape, device=model.device) for _ in range(1 + with_entropy)]
    op: Any = ops.linear_logprobs_and_entropy if with_entropy else ops.linear_logprobs
    for batch in pack(trajectories, max_tokens, model.device):
        hidden, head = _hidden_states(model, batch), model.lm_head.weight
        if torch.is_autocast_enabled(head.device.type):
            head = head.to(torch.get_autocast_dtype(head.device.type))
        scores = op(hidden.to(head.dtype), head, batch.target_tokens, temperature=temperature)
        lines, columns = torch.nonzero(batch.layout >= 0, as_tuple=True)
        places = (torch.tensor(batch.members, device=lines.device)[lines], columns)
        for result, values in zip(results, scores if with_entropy else [scores], strict=True):
            result[places] = values.index_select(0, batch.layout[lines, columns]).float()
    return results


def _hidden_states(model: Model, batch: PackedBatch) -> Tensor:
    """Those of the targets, as in `packed_logprobs` but with the model's activation checkpointing."""
    shape, body = Architecture.of(model), model.model
    tree = Tree(batch.positions, batch.subtree_end, shape.rotation(batch.positions))
    table = body.embed_tokens
    fused = (
        table.weight.is_cpu and table.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )
    x = functional.embedding(batch.tokens, table.weight, table.padding_idx, sparse=shape.tied and fused)
    for layer, window in zip(body.layers, shape.windows, strict=True):
        run = functools.partial(
            cpu_layer if fused else portable_layer, layer=layer, shape=shape, tree=tree, window=window
        )
        saving_memory = layer.gradient_checkpointing and torch.is_grad_enabled()
        x = checkpoint(run, x, use_reentrant=False) if saving_memory else run(x)
    return rms_norm(x.index_select(0, batch.target_rows), body.norm.weight, shape.eps)
