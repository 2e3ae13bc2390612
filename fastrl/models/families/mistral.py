"""Mistral: any window covers all layers."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, LayerSpec


def describe(model: Any) -> DecoderSpec:
    layers = model.model.layers
    mixer = parts.attention(layers[0], parts.rotation(model), window=model.config.sliding_window or 0)
    return parts.decoder(model, [LayerSpec(mixer, parts.dense(model.config), parts.NORMS)] * len(layers))
