"""Granite with experts: embeddings, scores, blocks and logits each have a multiplier."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import DecoderSpec, Experts, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, layers = model.config, model.model.layers
    experts = Experts(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        parts.activation(config.hidden_act),
        projections={"router": ("block_sparse_moe.router",)},
        tensors=parts.expert_tensors("block_sparse_moe.experts"),
    )
    return parts.decoder(
        model,
        [LayerSpec(parts.attention(layers[0], parts.rotation(model)), experts, parts.NORMS)] * len(layers),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
