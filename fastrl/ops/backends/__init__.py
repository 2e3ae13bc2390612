"""Chooses the kernels that run an op. `interface.Kernels` says what a backend provides."""

import functools
import importlib
import threading
import tomllib
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

NAMES = ("cpu", "cuda", "triton", "reference")
PREFERENCES = Path(__file__).with_name("preferences.toml")

_resolved: dict[tuple[Any, ...], str] = {}
_checking: set[tuple[str, str]] = set()
_lock = threading.RLock()


def choose(op: str, backend: str | None, *inputs: Tensor | None) -> str:
    """The backend that runs `op` on `inputs`. One that was asked for and cannot is an error."""
    first = inputs[0]
    assert first is not None
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; not {backend!r}")
    dtype = first.dtype
    for tensor in inputs[1:]:
        if tensor is not None and tensor.dtype == torch.float64:
            dtype = tensor.dtype
    return _resolve(op, backend, first.device, dtype)


def _resolve(op: str, backend: str | None, device: torch.device, dtype: torch.dtype) -> str:
    key = (op, backend, device, dtype)
    if key in _resolved:
        return _resolved[key]
    with _lock:
        if backend is not None and (op, backend) in _checking:
            return backend
        # The check reads results back, which a graph capture forbids; a later call will make it.
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        chosen = _first_working(op, backend, device, dtype, check=not capturing)
        if not capturing:
            _resolved[key] = chosen
        return chosen


# What torch.compiler.assume_constant_result does, without importing the compiler.
_resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _first_working(
    op: str, backend: str | None, device: torch.device, dtype: torch.dtype, check: bool
) -> str:
    if backend == "reference":
        return backend
    reasons = []
    for name in [backend] if backend else candidates(op, device.type):
        reason = (
            "kernels do not compute in float64" if dtype == torch.float64 else obstacle(name, device.type)
        )
        if reason is None and check and name != "cpu" and (fault := self_check(op, name, device, dtype)):
            reason = f"the {name} kernel failed its self-check ({fault})"
            if not backend:
                warnings.warn(f"fastrl: {op}: {reason}, and will not be used", RuntimeWarning, stacklevel=2)
        if reason is None:
            return name
        reasons.append(reason)
    why = "; ".join(dict.fromkeys(reasons))
    if backend:
        raise RuntimeError(f"backend {backend!r} cannot run {op}: {why}")
    warnings.warn(f"fastrl: {op} falls back to plain PyTorch: {why}", RuntimeWarning, stacklevel=2)
    return "reference"


def candidates(op: str, device: str) -> list[str]:
    """The backends that have a kernel for `op`, in order of preference."""
    if device != "cuda":
        return ["cpu"]
    if op == "tree_attention":
        return ["triton"]
    preferred = tomllib.loads(PREFERENCES.read_text("utf-8"))[op]
    return sorted(["cuda", "triton"], key=lambda name: name != preferred)


def obstacle(name: str, device: str) -> str | None:
    """Why backend `name` cannot run on tensors of this device type; None if it can."""
    try:
        return kernels(name).obstacle(device)
    except ImportError as error:
        return str(error)


def self_check(op: str, name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the kernel differs from the reference on a tiny input; None if it agrees."""
    from fastrl.ops._self_check import disagreement

    with _lock:
        _checking.add((op, name))
        try:
            return disagreement(op, name, device, dtype)
        finally:
            _checking.remove((op, name))


@functools.cache
def kernels(name: str) -> Any:
    return importlib.import_module(f"fastrl.ops.backends.{name}")
