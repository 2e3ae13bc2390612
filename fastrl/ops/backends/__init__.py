"""Chooses the kernels that run an op. `interface.Kernels` says what a backend provides."""

import functools
import importlib
import warnings

import torch
from torch import Tensor

from fastrl.ops.backends.interface import Kernels

NAMES = ("cpu", "cuda", "triton", "reference")


def choose(op: str, backend: str | None, *inputs: Tensor | None) -> str:
    """The backend that runs `op` on `inputs`. One that was asked for and cannot is an error."""
    assert inputs[0] is not None
    double = any(x is not None and x.dtype == torch.float64 for x in inputs)
    return _resolve(op, backend, inputs[0].device.type, double)


@torch.compiler.assume_constant_result
def _resolve(op: str, backend: str | None, device: str, double: bool) -> str:
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; not {backend!r}")
    return _resolve_once(op, backend, device, double)


@functools.cache
def _resolve_once(op: str, backend: str | None, device: str, double: bool) -> str:
    if backend == "reference":
        return backend
    name = backend or "cpu"
    reason = "kernels do not compute in float64" if double else obstacle(name, device)
    if reason is None:
        return name
    if backend is not None:
        raise RuntimeError(f"backend {backend!r} cannot run {op}: {reason}")
    warnings.warn(f"fastrl: {op} falls back to plain PyTorch: {reason}", RuntimeWarning, stacklevel=2)
    return "reference"


def obstacle(name: str, device: str) -> str | None:
    """Why backend `name` cannot run on tensors of this device type; None if it can."""
    try:
        return kernels(name).obstacle(device)
    except ImportError as error:
        return str(error)


@functools.cache
def kernels(name: str) -> Kernels:
    module: Kernels = importlib.import_module(f"fastrl.ops.backends.{name}")  # type: ignore[assignment]
    return module
