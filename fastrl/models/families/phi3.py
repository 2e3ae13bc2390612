"""Phi-3 and Phi-4: fused projections, and heads that may be only partly rotated."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, Dense, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, layers = model.config, model.model.layers
    mixer = parts.attention(
        layers[0],
        parts.rotation(model),
        window=config.sliding_window or 0,
        projections={"qkv": ("self_attn.qkv_proj",), "output": ("self_attn.o_proj",)},
    )
    mlp = Dense(
        config.intermediate_size,
        parts.activation(config.hidden_act),
        projections={"gate_up": ("mlp.gate_up_proj",), "down": ("mlp.down_proj",)},
    )
    return parts.decoder(model, [LayerSpec(mixer, mlp, parts.NORMS)] * len(layers))
