"""Argument checks. Kernels see raw memory, so whatever they assume is established here."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from fastrl.reference.logprobs import IGNORED

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = (*FLOATS, torch.bool, *INTEGERS)
SAMPLING_LIMITS = {"temperature": (0, 2.0**100), "top_k": (-1, 2**63), "top_p": (0, 1), "min_p": (0, 1)}


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    *shapes: Sequence[int],
    beside: Tensor | None = None,
) -> None:
    """`value` is a dense tensor of one of `dtypes` and `shapes` (if any), on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}; it must be one of {allowed}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if shapes and value.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {expected}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on device {value.device}, but the other inputs are on {beside.device}")


def matrix(name: str, value: Tensor, axes: str, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    tensor(name, value, dtypes)
    if value.dim() != 2:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {axes}")


def number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """`value` as a float in [low, high], or in (low, high] if `above`."""
    if isinstance(value, Tensor) and value.dim() == 0 and value.is_cpu and not value.requires_grad:
        value = value.item()
    if not isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    result = float(value)
    if not (low < result <= high or (result == low and not above)):
        limit = "" if high == math.inf else f" and at most {high:g}"
        raise ValueError(f"{name} must be {'above' if above else 'at least'} {low:g}{limit}, not {value}")
    return result


def inverse_temperature(temperature: float) -> float:
    return 1 / number("temperature", temperature, 1e-30, 1e30)


def token_ids(tokens: Tensor, vocab: int) -> None:
    """On the CPU only: elsewhere the check would stall the device, and a bad id gives NaN."""
    if not tokens.is_cpu or tokens.numel() == 0:
        return
    lowest, highest = torch.aminmax(tokens)
    if lowest.item() >= 0 and highest.item() < vocab:
        return
    wrong = ((tokens < 0) & (tokens != IGNORED)) | (tokens >= vocab)
    if wrong.any():
        raise ValueError(
            f"tokens holds the id {tokens[wrong][0].item()}, outside the vocabulary [0, {vocab}); "
            f"use {IGNORED} for a position to skip"
        )
