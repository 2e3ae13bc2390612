"""Qwen3.5, dense or with experts: gated delta nets, between which a few layers have gated attention."""

from typing import Any

from fastrl.models.families import parts
from fastrl.models.spec import Activation, DecoderSpec, DeltaNet, Dense, Experts, LayerSpec


def describe(model: Any) -> DecoderSpec:
    config, rotation = model.config, parts.rotation(model)
    if parts.activation(config.hidden_act) != Activation("silu"):
        raise parts.Unsupported(f"its convolution's activation is {config.hidden_act}, not SiLU")
    delta_net, feed_forward = _delta_net(config), _feed_forward(config)
    mixers = (
        delta_net if hasattr(layer, "linear_attn") else parts.attention(layer, rotation, gated=True)
        for layer in model.model.layers
    )
    return parts.decoder(
        model, (LayerSpec(mixer, feed_forward, parts.NORMS) for mixer in mixers), norm_offset=1.0
    )


def _delta_net(config: Any) -> DeltaNet:
    tensors = {"conv": "conv1d.weight", "a_log": "A_log", "dt_bias": "dt_bias", "delta_norm": "norm.weight"}
    return DeltaNet(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        projections={
            "qkv": tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
            "output": ("linear_attn.out_proj",),
        },
        tensors={role: f"linear_attn.{name}" for role, name in tensors.items()},
    )


def _feed_forward(config: Any) -> Dense | Experts:
    if config.model_type == "qwen3_5_text":
        return parts.dense(config)
    gates = {"router": ("mlp.gate",), "shared_gate": ("mlp.shared_expert_gate",)}
    return parts.experts(
        config,
        shared_inner=config.shared_expert_intermediate_size,
        projections=gates | parts.mlp_projections("mlp.shared_expert"),
    )
