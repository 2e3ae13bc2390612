"""The model families that run natively. Each has a file that reads a `DecoderSpec` from its model."""

from collections.abc import Callable
from typing import Any

import torch

from fastrl.models.families import (
    gemma3,
    gpt_oss,
    granitemoe,
    llama,
    mistral,
    phi3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from fastrl.models.families.parts import Unsupported
from fastrl.models.spec import Attention, DecoderSpec, LayerSpec

FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "Gemma3ForCausalLM": gemma3.describe,
    "GptOssForCausalLM": gpt_oss.describe,
    "GraniteMoeForCausalLM": granitemoe.describe,
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Phi3ForCausalLM": phi3.describe,
    "Qwen2ForCausalLM": llama.describe,
    "Qwen3ForCausalLM": llama.describe,
    "Qwen3MoeForCausalLM": qwen3_moe.describe,
    "Qwen3_5ForCausalLM": qwen3_5.describe,
    "Qwen3_5MoeForCausalLM": qwen3_5.describe,
    "SmolLM3ForCausalLM": smollm3.describe,
}
LARGEST_HEAD = 256


def describe(model: Any) -> DecoderSpec:
    """Raises `Unsupported`, with the reason, for a model that no spec describes."""
    kind = type(model)
    if kind.__name__ not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        raise Unsupported(f"{kind.__name__} is not one of the native architectures")
    spec = FAMILIES[kind.__name__](model)
    for layer in spec.layers:
        mixer = layer.mixer
        size = mixer.head_size if isinstance(mixer, Attention) else max(mixer.key_size, mixer.value_size)
        if size > LARGEST_HEAD:
            raise Unsupported(f"its heads of size {size} are too large")
    ends = type(model.lm_head) is torch.nn.Linear and _is_plain(model.model.embed_tokens, torch.nn.Embedding)
    if not ends or not all(map(_has_plain_weights, model.model.layers, spec.layers)):
        raise Unsupported("some of its layers are quantised or wrapped")
    if model.lm_head.bias is not None:
        raise Unsupported("its output layer has a bias")
    return spec


def why_not_native(model: Any) -> str | None:
    try:
        describe(model)
    except Unsupported as error:
        return str(error)
    return None


def _has_plain_weights(layer: Any, spec: LayerSpec) -> bool:
    try:
        linears = [layer.get_submodule(path) for paths in spec.projections.values() for path in paths]
        tensors = [layer.get_parameter(name) for name in spec.tensors.values()]
    except AttributeError:
        return False
    plain = all(_is_plain(linear, torch.nn.Linear) for linear in linears)
    return plain and all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in tensors)


def _is_plain(module: torch.nn.Module, kind: type) -> bool:
    """Routers and scaled embeddings have classes of their family's own."""
    return type(module) is kind or type(module).__module__.startswith("transformers.models.")
