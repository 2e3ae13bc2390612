"""SmolLM3: some layers have no RoPE."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, rotation, mlp = model.config, parts.rotation(model), parts.dense(model.config)
    layers = []
    for layer, kind in zip(model.model.layers, config.layer_types, strict=False):
        window = config.sliding_window if kind == "sliding_attention" else 0
        mixer = parts.attention(layer, rotation if layer.self_attn.use_rope else None, window=window)
        layers.append(LayerSpec(mixer, mlp, parts.NORMS))
    return parts.decoder(model, layers)
