"""A packed batch for any causal model, which transformers runs on padded rows."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastrl.models import lora
from fastrl.models.loading import Model
from fastrl.ops.rounding import narrow
from fastrl.types import PackedBatch


def as_rows(batch: PackedBatch) -> tuple[dict[str, Any], Tensor]:
    """For any causal model: a right-padded row for each path from a root to a leaf.

    Returns the model's arguments, and where the targets' hidden states are among all rows end to end.
    """
    paths: list[list[int]] = []
    line_of_row = []
    for row, position in enumerate(batch.positions.tolist()):
        if not paths or position < len(paths[-1]):
            paths.append(paths[-1][:position] if paths else [])
        paths[-1].append(row)
        line_of_row.append(len(paths) - 1)
    width, device = max(map(len, paths)), batch.tokens.device
    rows = torch.tensor([path + [-1] * (width - len(path)) for path in paths], device=device)
    lines = torch.tensor(line_of_row, device=device)[batch.target_rows]
    index = lines * width + batch.positions[batch.target_rows]
    # No token sees the padding after it. Masked, it could leave a sliding window with no keys, and so NaN.
    return {
        "input_ids": batch.tokens[rows],
        "attention_mask": torch.ones_like(rows),
        "use_cache": False,
    }, index


def round_without_bias(model: Model) -> None:
    """Autocast would round matrices to nearest. From now on, modules under it are given `narrow`'s."""
    if vars(model).get("_rounds_without_bias") or not _in_bfloat16(model.get_input_embeddings().weight):
        return
    model._rounds_without_bias = True
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    for module in model.modules():
        names = {
            key: first_names[id(parameter)]
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.dim() > 1 and not key.endswith(lora.PARTS)
        }
        if names and not isinstance(module, torch.nn.Embedding):  # a look-up is not cast
            module.register_forward_pre_hook(functools.partial(_lend_narrow_copies, names))
            module.register_forward_hook(functools.partial(_take_back, names), always_call=True)


def _in_bfloat16(weight: Tensor) -> bool:
    kind = weight.device.type
    if weight.dtype != torch.float32 or not torch.amp.is_autocast_available(kind):
        return False
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16


def _lend_narrow_copies(names: dict[str, str], module: Module, _: Any) -> None:
    for key, name in names.items():
        if _in_bfloat16(parameter := getattr(module, key)):
            vars(module)[key] = _Narrowed.apply(parameter, name)  # found before the parameter is


def _take_back(names: dict[str, str], module: Module, *_: Any) -> None:
    for key in names:
        vars(module).pop(key, None)


class _Narrowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, name: str) -> Tensor:
        return narrow(weight, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None
