"""A multimodal model trains on text, and is saved whole, as the class that it was."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

# Given text alone, these compute just what their language model does.
WRAPPERS = ("gemma3", "llava", "mistral3", "qwen3_5", "qwen3_5_moe")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_UNREAD = "mtp."  # transformers has no module for multi-token prediction, and other programs do


@dataclass(frozen=True)
class Rest:
    """What a checkpoint has beside the model that is trained. Copies of that model share it."""

    wrapper: Any = None  # with no language model in it
    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def __deepcopy__(self, _: Any) -> "Rest":
        return self


def auto_class(config: Any) -> Any:
    """The class of transformers' that loads all of a checkpoint with this config."""
    import transformers

    whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    whole &= "text_config" in config.sub_configs and not config.is_encoder_decoder
    whole &= not any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def keep_rest(model: Any, folder: Path) -> None:
    """Gives a model what transformers leaves in its folder. The tensors are mapped, and not read."""
    tensors: dict[str, Any] = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            tensors |= {key: stored.get_tensor(key) for key in stored.keys() if key.startswith(_UNREAD)}  # noqa: SIM118
    files = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).exists()}
    model._fastrl_rest = Rest(None, tensors, files)


def rest_of(model: Any) -> Rest:
    return vars(model).get("_fastrl_rest") or Rest()


def text_model(model: Any) -> Any:
    """A wrapper's language model as a causal model, on the same parameters. Any other stays as it is."""
    from transformers import AutoModelForCausalLM

    stock = type(model).__module__.startswith("transformers.models.")
    if not (stock and model.config.model_type in WRAPPERS and hasattr(model, "lm_head")):
        return model
    body = model.model.language_model
    if getattr(body.config, "final_logit_softcapping", None):  # which a wrapper does not apply
        return model
    with torch.device("meta"):
        text = AutoModelForCausalLM.from_config(copy.deepcopy(body.config))
    text.model, text.lm_head, text.config = body, model.lm_head, body.config
    text.generation_config, text.name_or_path = model.generation_config, model.name_or_path
    text._fastrl_rest = replace(rest_of(model), wrapper=_around(model, None, None))
    return text.train(model.training)


def whole_model(model: Any) -> Any:
    """Undoes `text_model`, with the parameters that the model has now."""
    if (wrapper := rest_of(model).wrapper) is None:
        return model
    whole = _around(wrapper, model.model, model.lm_head)
    whole.generation_config = model.generation_config
    return whole


def text_name(model: Any, name: str) -> str:
    """What `model` calls a parameter that may be named as its wrapper has it."""
    return name.replace("model.language_model.", "model.") if rest_of(model).wrapper else name


def _around(wrapper: Any, body: Any, head: Any) -> Any:
    outer, inner = copy.copy(wrapper), copy.copy(wrapper.model)
    inner._modules = inner._modules | {"language_model": body}
    outer._modules = outer._modules | {"model": inner, "lm_head": head}
    return outer
