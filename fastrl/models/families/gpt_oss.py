"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import Activation, DecoderSpec, Experts, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, rotation = model.config, parts.rotation(model)
    matrices = parts.expert_tensors("mlp.experts")
    # Older versions of transformers fix the activation's constants, whatever the config says.
    module = model.model.layers[0].mlp.experts
    module = getattr(module, "get_base_layer", lambda: module)()  # peft may have wrapped it
    experts = Experts(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        Activation("clamped", module.alpha, module.limit, interleaved=True),
        transposed=True,
        projections={"router": ("mlp.router",)},
        tensors=matrices | {f"{role}_bias": f"{name}_bias" for role, name in matrices.items()},
    )
    layers = (
        LayerSpec(
            parts.attention(layer, rotation, tensors={"sinks": "self_attn.sinks"}), experts, parts.NORMS
        )
        for layer in model.model.layers
    )
    return parts.decoder(model, layers)
