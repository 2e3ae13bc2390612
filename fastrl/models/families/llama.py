"""Llama, Qwen2 and Qwen3, which differ only in biases, windows and the norms of queries and keys."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, LayerSpec


def describe(model: Any) -> DecoderSpec:
    rotation, mlp = parts.rotation(model), parts.dense(model.config)
    layers = (LayerSpec(parts.attention(layer, rotation), mlp, parts.NORMS) for layer in model.model.layers)
    return parts.decoder(model, layers)
