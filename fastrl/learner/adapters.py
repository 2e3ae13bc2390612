"""Gives a model its LoRA adapter: a new one, or the one that peft has put on it."""

from collections.abc import Sequence
from typing import Any

import torch

from fastrl.models import lora
from fastrl.models.classifier import is_classifier
from fastrl.models.families.parts import Unsupported
from fastrl.models.loading import Model


def add_adapter(model: Model, rank: int, alpha: float, targets: Sequence[str], seed: int) -> None:
    """Freezes the model and adapts its layers. A classifier's own head is new, so it is trained in full."""
    if lora.adapted(model) or hasattr(model, "peft_config"):
        raise ValueError(f"lora_rank is {rank}, but the model has an adapter already: leave lora_rank out")
    lora.add_adapter(model.base_model if is_classifier(model) else model, rank, alpha, targets, seed)


def is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model") and hasattr(model, "peft_config")


def from_peft(wrapped: Any) -> Model:
    """Returns a transformers model that shares the parameters of a peft model, which stays as it is.

    Plain LoRA becomes fastrl's own, which the fast paths know. Any other kind runs through peft's layers.
    """
    if wrapped.active_peft_config.is_prompt_learning:
        raise ValueError(f"peft's {wrapped.peft_type.value} is not supported: use an adapter such as LoRA")
    try:
        model = plain_view(wrapped)
    except Unsupported:
        return wrapped.get_base_model()
    return model if lora.adapted(model) else wrapped.get_base_model()


def plain_view(model: Any) -> Model:
    """Returns new modules on the same parameters, in which peft's active LoRA, if any, is fastrl's own.

    They compute what the model does at this moment, less LoRA's dropout. Raises `Unsupported` otherwise.
    """
    if is_peft(model):
        if model.active_peft_config.is_prompt_learning:
            raise Unsupported(f"peft's {model.peft_type.value} adds tokens of its own")
        model = model.get_base_model()
    view = _view(model, "")
    for name in ("peft_config", "forward", "generate"):  # the methods are bound to the original
        vars(view).pop(name, None)
    if lora.adapted(view.get_output_embeddings() or torch.nn.Identity()):
        raise Unsupported("peft adapts the output layer")
    return view


def _view(module: Any, name: str) -> Any:
    if name and "forward" in vars(module):
        raise Unsupported(f"{name} has been patched")
    if type(module).__module__.startswith("peft."):
        return _view_of_peft_layer(module, name)
    view = object.__new__(type(module))
    vars(view).update({k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    for key, child in module._modules.items():
        view._modules[key] = None if child is None else _view(child, f"{name}.{key}".lstrip("."))
    return view


def _view_of_peft_layer(layer: Any, name: str) -> Any:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise Unsupported(f"{name} has been hooked")
    if kind == "peft.utils.other.ModulesToSaveWrapper":
        active = [] if layer.disable_adapters else layer.active_adapters
        own = active and all(adapter in layer.modules_to_save for adapter in active)
        return _view(layer.modules_to_save[active[0]] if own else layer.original_module, name)
    if kind not in ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.ParamWrapper"):
        raise Unsupported(f"{name} is a {kind}, and not plain LoRA")
    if layer.merged:
        raise Unsupported(f"peft has merged the adapter of {name}")
    view = _view(layer.base_layer, name)
    active = [] if layer.disable_adapters else [key for key in layer.active_adapters if key in layer.lora_A]
    for adapter in active:
        key = getattr(layer, "parameter_name", "weight")
        linear = lora.can_adapt(view, key)
        if (
            not linear
            or active[1:]
            or adapter in layer.lora_variant
            or layer.lora_B[adapter].bias is not None
        ):
            raise Unsupported(
                f"peft's adapter on {name} is not one plain LoRA of a linear layer or of experts"
            )
        lora.attach(
            view, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter], key
        )
    return view
