"""A model's last hidden states at the targets of a packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.models.blocks.work import Pass
from fastrl.models.ends import embed
from fastrl.models.families import describe
from fastrl.models.families.parts import Unsupported
from fastrl.models.kept import Recall
from fastrl.models.layer import fused_layer
from fastrl.models.loading import Model
from fastrl.models.routing import Routing
from fastrl.models.rows import as_rows, round_without_bias
from fastrl.models.spec import EMBEDDING, DecoderSpec
from fastrl.models.trunk import Trunk
from fastrl.models.working import WorkingWeights, wide
from fastrl.ops import checks as check
from fastrl.ops.products import without_autocast
from fastrl.ops.rounding import narrow
from fastrl.types import PackedBatch


def packed_hidden(model: Model, batch: PackedBatch, into_grad: bool = False) -> Tensor:
    """[targets, width]: what the output layer reads. Differentiable; `laid_out` sorts it by episode."""
    if spec := native_spec(model):
        return native_hidden(model, spec, batch, Routing(spec, None, replay=False), into_grad)[0]
    check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
    round_without_bias(model)
    inputs, index = as_rows(batch)
    return take(model.base_model(**inputs).last_hidden_state.flatten(0, 1), index)


def native_spec(model: Model) -> DecoderSpec | None:
    """Returns None for a model that runs through transformers."""
    if working := WorkingWeights.of(model):
        return working.spec
    try:
        return describe(model)
    except Unsupported:
        return None


def product_dtype(model: Model) -> torch.dtype:
    """That of the model's working weights, or else autocast's, or else the model's own."""
    if working := WorkingWeights.of(model):
        return working.dtype
    table = model.get_input_embeddings().weight
    kind = table.device.type
    if (
        table.dtype != torch.float64
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    ):
        return torch.get_autocast_dtype(kind)
    return table.dtype


def laid_out(values: Tensor, batch: PackedBatch) -> Tensor:
    """One value for each target, as [episode, action], with 0 past an episode's last action."""
    return torch.where(batch.layout >= 0, take(values, batch.layout.clamp(min=0)), 0.0)


def take(source: Tensor, index: Tensor) -> Tensor:
    """source[index], whose backward on a CPU does not depend on how threads interleave."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape)


def native_hidden(
    model: Model,
    spec: DecoderSpec,
    batch: PackedBatch,
    routing: Routing,
    into_grad: bool,
    recall: Recall | None = None,
    trunk: Trunk | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`packed_hidden` of a native model. Also each router's logits, [tokens, experts]."""
    check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
    body, working, dtype = model.model, WorkingWeights.of(model), product_dtype(model)
    with without_autocast(batch.tokens.device):
        if working:
            working.catch_up()
        table = working.embedding if working else narrow(body.embed_tokens.weight, EMBEDDING, dtype)
        run = Pass(spec, batch, dtype, working, into_grad, routing, recall, trunk)
        x = embed(batch.tokens, body.embed_tokens, table, into_grad)
        x = x if spec.embedding_scale == 1 else x * spec.embedding_scale
        delta: Any = None
        router_logits = []
        for index, layer in enumerate(body.layers):
            x, delta, logits = _with_weights(
                layer, fused_layer, x, delta, layer, index, run, _recomputes(layer, index, batch)
            )
            if logits is not None:
                router_logits.append(logits)
        last, gain = take(x + delta, batch.target_rows), spec.canonical("final_norm", body.norm.weight)
        return functional.rms_norm(last, last.shape[1:], gain.to(wide(dtype)), spec.eps), router_logits


def _recomputes(layer: Any, index: int, batch: PackedBatch) -> bool:
    return layer.gradient_checkpointing or index < batch.recomputed_layers


def _with_weights(layer: Any, run: Callable[..., Any], *args: Any) -> Any:
    """A sharded layer has its weights whole only within its own `with_weights`."""
    return layer.with_weights(run, *args) if hasattr(layer, "with_weights") else run(*args)
