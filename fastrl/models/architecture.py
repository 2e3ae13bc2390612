"""What the native code needs to know about a Llama-like model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.models.loading import Model

NATIVE_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")

# The projections of a layer. Those that read the same input are computed as one product.
PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}


def why_not_native(model: Model) -> str | None:
    config, name = model.config, type(model).__name__
    if name not in NATIVE_CLASSES or not type(model).__module__.startswith("transformers.models."):
        return f"{name} is not one of the native architectures (Llama, Mistral, Qwen2, Qwen3)"
    if config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}, not SiLU"
    rotary, head_size = model.model.rotary_emb, model.model.layers[0].self_attn.head_dim
    if rotary.rope_type == "longrope":
        return "its RoPE frequencies change with the length of the sequence"
    if 2 * len(rotary.inv_freq) != head_size or head_size > 256:
        return f"its heads of size {head_size} are too large or only partly rotated"
    paths = [path for group in PROJECTIONS.values() for path in group]
    linears = [model.lm_head, *(layer.get_submodule(path) for layer in model.model.layers for path in paths)]
    plain = all(type(linear) is torch.nn.Linear for linear in linears)
    if not plain or type(model.model.embed_tokens) is not torch.nn.Embedding:
        return "some of its layers are quantised or wrapped"
    if model.lm_head.bias is not None:
        return "its output layer has a bias"
    return None


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    windows: tuple[int, ...]  # for each layer, how far back attention reaches; 0 is all the way
    context: int
    tied: bool
    frequencies: Tensor
    rotation_scale: float

    @classmethod
    def of(cls, model: Model) -> "Architecture":
        config, layers = model.config, model.model.layers
        everywhere = config.sliding_window if config.model_type == "mistral" else None
        # A fresh module, because casting a model to half precision rounds the frequencies in its own.
        rotary = type(model.model.rotary_emb)(config)
        return cls(
            vocab=len(model.lm_head.weight),
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=layers[0].self_attn.head_dim,
            eps=config.rms_norm_eps,
            windows=tuple(getattr(layer.self_attn, "sliding_window", everywhere) or 0 for layer in layers),
            context=config.max_position_embeddings,
            tied=model.lm_head.weight is model.model.embed_tokens.weight,
            frequencies=rotary.inv_freq.float(),
            rotation_scale=rotary.attention_scaling,
        )

    def rotation(self, positions: Tensor) -> Tensor:
        """[positions, head_size]: RoPE's cosines, then its sines."""
        angles = positions[:, None].float() * self.frequencies.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.rotation_scale
