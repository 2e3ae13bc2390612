"""Gemma 3: norms on both sides of each block, and one RoPE for sliding layers and another for the rest."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, LayerSpec

NORMS = {
    "attention_norm": "input_layernorm.weight",
    "attention_out_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_out_norm": "post_feedforward_layernorm.weight",
}


def describe(model: Any) -> DecoderSpec:
    config = model.config
    if config.use_bidirectional_attention:
        raise parts.Unsupported("its attention is not causal")
    rotations = {kind: parts.rotation(model, f"{kind}_") for kind in set(config.layer_types)}
    mlp = parts.dense(config, config.hidden_activation)
    layers = (
        LayerSpec(parts.attention(layer, rotations[layer.self_attn.layer_type]), mlp, NORMS)
        for layer in model.model.layers
    )
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return parts.decoder(model, layers, norm_offset=1.0, embedding_scale=scale, logit_cap=cap)
