"""Chooses the kernels that run an op. `interface.Kernels` says what a backend provides."""

import contextlib
import functools
import importlib
import threading
import tomllib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

NAMES = ("cpu", "cuda", "triton", "reference")
PREFERENCES = Path(__file__).with_name("preferences.toml")
# The CPU's engine has these inside its one call, so on their own they are plain PyTorch there.
STEP_OPS = ("prefill_attention", "delta_step", "expert_step")
# On a GPU these have kernels in Triton alone.
TRITON_OPS = ("tree_attention", "layer", "experts", "delta_net", "narrow", *STEP_OPS)

Heads = tuple[int, int, int]  # how many for queries, how many for keys and values, and their size

# It runs the ops, which are built on this module, so fastrl.ops hands it in.
disagreement: Callable[..., str | None] = cast(Any, None)

_resolved: dict[tuple[Any, ...], str] = {}
_checking: set[tuple[str, str]] = set()
_lock = threading.RLock()


def choose(op: str, backend: str | None, *inputs: Tensor | None, heads: Heads | None = None) -> str:
    """The backend that runs `op` on `inputs`. One that was asked for and cannot is an error.

    Triton compiles a kernel for each shape of attention. Given a model's `heads`, that very one is checked.
    """
    first = inputs[0]
    assert first is not None
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; not {backend!r}")
    dtype = first.dtype
    for tensor in inputs[1:]:
        if tensor is not None and tensor.dtype == torch.float64:
            dtype = tensor.dtype
    return _resolve(op, backend, first.device, dtype, heads)


def chosen() -> dict[str, str]:
    """The backend that each op used so far was last given, where none was asked for."""
    return {op: name for (op, asked, *_), name in _resolved.items() if asked is None}


def _resolve(
    op: str, backend: str | None, device: torch.device, dtype: torch.dtype, heads: Heads | None
) -> str:
    key = (op, backend, device, dtype, heads)
    if key in _resolved:
        return _resolved[key]
    # Backends probe the current device, and would open a context there.
    with _lock, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if backend is not None and (op, backend) in _checking:
            return backend
        # The check reads results back, which a graph capture forbids; a later call will make it.
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        name = _first_working(op, backend, device, dtype, heads, check=not capturing)
        if not capturing:
            _resolved[key] = name
        return name


# What torch.compiler.assume_constant_result does, without importing the compiler.
_resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _first_working(
    op: str, backend: str | None, device: torch.device, dtype: torch.dtype, heads: Heads | None, check: bool
) -> str:
    names = [backend] if backend else candidates(op, device.type)
    if names == ["reference"]:
        return "reference"
    reasons, absent = [], []
    for name in names:
        reason = (
            "kernels do not compute in float64" if dtype == torch.float64 else obstacle(name, device.type)
        )
        if reason:
            absent.append(reason)
        elif check and name != "cpu" and (fault := self_check(op, name, device, dtype, heads)):
            reason = f"the {name} kernel failed its self-check ({fault})"
            if not backend:
                warnings.warn(f"fastrl: {op}: {reason}, and will not be used", RuntimeWarning, stacklevel=2)
        if reason is None:
            if absent:  # the text does not name the op, so Python shows it once for them all
                warnings.warn(
                    f"fastrl: using the {name} kernels, as {absent[0]}", RuntimeWarning, stacklevel=2
                )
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
        return ["reference" if op in STEP_OPS else "cpu"]
    if op in TRITON_OPS:
        return ["triton"]
    preferred = tomllib.loads(PREFERENCES.read_text("utf-8"))[op]
    return sorted(["cuda", "triton"], key=lambda name: name != preferred)


def obstacle(name: str, device: str) -> str | None:
    """Why backend `name` cannot run on tensors of this device type; None if it can."""
    try:
        return kernels(name).obstacle(device)
    except ImportError as error:
        return str(error)


def self_check(
    op: str, name: str, device: torch.device, dtype: torch.dtype, heads: Heads | None = None
) -> str | None:
    """How the kernel differs from the reference on a tiny input; None if it agrees."""
    with _lock:
        _checking.add((op, name))
        try:
            return disagreement(op, name, device, dtype, heads)
        finally:
            _checking.remove((op, name))


@functools.cache
def kernels(name: str) -> Any:
    return importlib.import_module(f"fastrl.ops.backends.{name}")
