"""Qwen3 with experts, in all layers or in some."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, rotation = model.config, parts.rotation(model)
    experts, mlp = parts.experts(config, renormalized=config.norm_topk_prob), parts.dense(config)
    layers = (
        LayerSpec(
            parts.attention(layer, rotation), experts if hasattr(layer.mlp, "experts") else mlp, parts.NORMS
        )
        for layer in model.model.layers
    )
    return parts.decoder(model, layers)
