"""The blocks of a family, as Llama has them and names them. A family's file says only what differs."""

from collections.abc import Iterable
from typing import Any

import torch

from fastrl.models.spec import Activation, Attention, DecoderSpec, Dense, Experts, LayerSpec, Rotation

NORMS = {"attention_norm": "input_layernorm.weight", "mlp_norm": "post_attention_layernorm.weight"}
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation("gelu_tanh")),
}


class Unsupported(ValueError):
    """Its text says why a model cannot run natively."""


def decoder(model: Any, layers: Iterable[LayerSpec], **differences: Any) -> DecoderSpec:
    usual = {
        "vocab": model.lm_head.weight.shape[0],
        "hidden": model.config.hidden_size,
        "eps": model.config.rms_norm_eps,
        "context": model.config.max_position_embeddings,
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
    }
    return DecoderSpec(layers=tuple(layers), **usual | differences)


def rotation(model: Any, prefix: str = "") -> Rotation:
    """`prefix` chooses among the tables of a model that has one for each type of layer."""
    # A fresh module, because casting a model to half precision rounds the frequencies in its own.
    with torch.device("cpu"):
        rotary = type(model.model.rotary_emb)(model.config)
    if rotary.rope_type == "longrope":
        raise Unsupported("its RoPE frequencies change with the length of the sequence")
    frequencies, scale = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
    return Rotation(tuple(frequencies.float().tolist()), scale)


def attention(layer: Any, rotation: Rotation | None, **differences: Any) -> Attention:
    module = layer.self_attn
    tensors = {norm: f"self_attn.{norm}.weight" for norm in ("q_norm", "k_norm") if hasattr(module, norm)}
    usual = {
        "heads": module.config.num_attention_heads,
        "kv_heads": module.config.num_key_value_heads,
        "head_size": module.head_dim,
        "scale": module.scaling,
        "window": getattr(module, "sliding_window", None) or 0,
        "projections": {
            "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "output": ("self_attn.o_proj",),
        },
        "tensors": tensors,
    }
    return Attention(rotation=rotation, **usual | differences)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name}, not SiLU or GELU's tanh form")
    return _ACTIVATIONS[name]


def mlp_projections(path: str) -> dict[str, tuple[str, ...]]:
    return {"gate_up": (f"{path}.gate_proj", f"{path}.up_proj"), "down": (f"{path}.down_proj",)}


def dense(config: Any, activation_name: str | None = None) -> Dense:
    function = activation(activation_name or config.hidden_act)
    return Dense(config.intermediate_size, function, projections=mlp_projections("mlp"))


def expert_tensors(path: str) -> dict[str, str]:
    return {"experts_gate_up": f"{path}.gate_up_proj", "experts_down": f"{path}.down_proj"}


def experts(config: Any, **differences: Any) -> Experts:
    """As Qwen has them."""
    usual: dict[str, Any] = {
        "projections": {"router": ("mlp.gate",)},
        "tensors": expert_tensors("mlp.experts"),
    }
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return Experts(*sizes, activation(config.hidden_act), **usual | differences)
