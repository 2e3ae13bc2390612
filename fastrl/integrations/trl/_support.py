"""Whether fastrl's own forward passes compute what a trainer's model would."""

from typing import Any

import torch

from fastrl.models.architecture import why_not_native
from fastrl.models.loading import Model

_WHOLE_COPIES = ("NO", "MULTI_CPU", "MULTI_GPU")  # one process, or DDP
_HARMLESS_HOOK = "make_inputs_require_grads"  # comes with activation checkpointing


def model_obstacle(trainer: Any, model: Model) -> str | None:
    """Why the weights of `model`, taken out of its DDP wrapper, cannot be run directly; None if they can."""
    accelerator = trainer.accelerator
    if accelerator.distributed_type.name not in _WHOLE_COPIES:
        return f"{accelerator.distributed_type.name} manages the model's weights"
    if getattr(accelerator, "parallelism_config", None) is not None:
        return "the model or its sequences are split by a parallelism_config"
    if hasattr(model, "peft_config"):
        return "the model has peft adapters"
    if reason := why_not_native(model):
        return reason
    if trainer.args.cast_lm_head_to_fp32:
        return "the output layer is cast by cast_lm_head_to_fp32"
    if model.config.attention_dropout:
        return "the model has attention dropout"
    kinds = {(type(weight), weight.device, weight.dtype) for weight in model.parameters()}
    if kinds != {(torch.nn.Parameter, model.device, model.dtype)} or model.device.type not in ("cpu", "cuda"):
        return "the weights are not plain tensors of one dtype on one CPU or CUDA device"
    for name, module in model.named_modules():
        if module is not model and _is_altered(module):
            return f"{name} has been hooked, patched or replaced"
    return None


def _is_altered(module: torch.nn.Module) -> bool:
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    hooks = {getattr(hook, "__name__", "") for table in tables for hook in table.values()}
    stock = type(module).__module__.startswith(("torch.nn.modules.", "transformers."))
    return bool(hooks - {_HARMLESS_HOOK}) or "forward" in vars(module) or not stock
