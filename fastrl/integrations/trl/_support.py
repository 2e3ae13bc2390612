"""Whether fastrl's own forward passes compute what a trainer's model would."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastrl.learner.adapters import plain_view
from fastrl.models import lora
from fastrl.models.families import why_not_native
from fastrl.models.families.parts import Unsupported
from fastrl.models.loading import Model

SCORING = "the log-probability pass"
_WHOLE_COPIES = ("NO", "MULTI_CPU", "MULTI_GPU")  # one process, or DDP
# The first comes with activation checkpointing, and the second only records what transformers is asked for.
_HARMLESS_HOOKS = ("make_inputs_require_grads", "output_capturing_hook")


def native_view(trainer: Any, model: Any) -> Model:
    """Returns a model for fastrl's passes, on the parameters and the active adapter of this one.

    It is made for each use, so it follows whatever TRL or the user has switched. Raises `Unsupported`.
    """
    accelerator = trainer.accelerator
    if accelerator.distributed_type.name not in _WHOLE_COPIES:
        raise Unsupported(f"{accelerator.distributed_type.name} manages the model's weights")
    if getattr(accelerator, "parallelism_config", None) is not None:
        raise Unsupported("the model or its sequences are split by a parallelism_config")
    if getattr(trainer.args, "cast_lm_head_to_fp32", False):
        raise Unsupported("the output layer is cast by cast_lm_head_to_fp32")
    if hasattr(model, "_orig_mod"):
        raise Unsupported("the model is under torch.compile")
    view = plain_view(model)
    if reason := why_not_native(view):
        raise Unsupported(reason)
    weights = [p for name, p in view.named_parameters() if not name.endswith(lora.PARTS)]
    kinds = {(type(p), p.device) for p in weights}, {p.dtype for p in weights if p.dim() > 1}
    if kinds != ({(torch.nn.Parameter, view.device)}, {view.dtype}) or view.device.type not in (
        "cpu",
        "cuda",
    ):
        raise Unsupported("the weights are not plain tensors of one dtype on one CPU or CUDA device")
    for name, module in view.named_modules():
        if module is not view and _is_altered(module):
            raise Unsupported(f"{name} has been hooked or replaced")
    return view


def require_same_pass(model: Any, view: Model, width: int) -> None:
    """Raises `Unsupported` if transformers would run rows of this width otherwise than the packed pass."""
    adapted = bool(lora.adapted(view))
    for name, module in model.named_modules():
        if not module.training:
            continue
        if getattr(module, "attention_dropout", 0):
            raise Unsupported(f"{name} has attention dropout")
        idle = "lora_dropout" in name and not adapted
        if isinstance(module, torch.nn.Dropout) and module.p and not idle:
            raise Unsupported(f"{name} is dropout, which disable_dropout=True would turn off")
    if "dynamic" in str(view.model.rotary_emb.rope_type) and width > view.config.max_position_embeddings:
        raise Unsupported("the batch is longer than the model's context, where its RoPE frequencies change")


def left_to_trl(trainer: Any, part: str, reason: Exception | str) -> None:
    """Warns once for each part of a trainer."""
    warned = vars(trainer).setdefault("_left_to_trl", set())
    if part not in warned:
        warned.add(part)
        warnings.warn(f"fastrl: {part} is left to TRL: {reason}", RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def replaced(model: Any, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Stands in for a method of one model. Calls still pass through its wrapper, so DDP all-reduces."""
    own = vars(model).get(method)
    vars(model)[method] = function
    try:
        yield
    finally:
        del vars(model)[method]
        if own is not None:
            vars(model)[method] = own


def _is_altered(module: torch.nn.Module) -> bool:
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    adapter = vars(module).get("lora_hooks", ())
    hooks = {
        getattr(hook, "__name__", "") for table in tables for key, hook in table.items() if key not in adapter
    }
    stock = type(module).__module__.startswith(("torch.nn.modules.", "transformers."))
    return bool(hooks.difference(_HARMLESS_HOOKS)) or not stock
