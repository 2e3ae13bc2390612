"""The SIMD kernels of csrc/cpu. csrc/cpu/kernels.h lists them; each is an attribute of this module."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

try:
    native: Any = importlib.import_module("fastrl._cpu")
except ModuleNotFoundError as error:
    raise ImportError(
        f"the fastrl in {Path(__file__).parents[2]} has no compiled kernels. If that is a source checkout, "
        "start Python in another folder, or build them there with `pip install -e .`"
    ) from error

_BUILDS = {build.name: build for build in native.supported}


def _build(name: str) -> Any:
    if name not in _BUILDS:
        raise ValueError(f"FASTRL_CPU_ISA: this CPU has no {name!r}; it has {', '.join(_BUILDS)}")
    return _BUILDS[name]


active = _build(os.environ.get("FASTRL_CPU_ISA") or list(_BUILDS)[-1])
_parent = os.getpid()


def obstacle(device: str) -> str | None:
    return None if device == "cpu" else f"the cpu kernels do not take tensors on device {device}"


def instruction_sets() -> list[str]:
    """Those that this CPU runs, slowest first. The baseline is NEON on Arm and SSE2 on x86."""
    return list(_BUILDS)


@contextlib.contextmanager
def using(instruction_set: str) -> Iterator[None]:
    global active
    previous, active = active, _build(instruction_set)
    try:
        yield
    finally:
        active = previous


def threads() -> int:
    # A forked child has the parent's OpenMP pool but not its threads, and would wait for them for ever.
    return torch.get_num_threads() if os.getpid() == _parent else 1


def __getattr__(name: str) -> Callable[..., None]:
    if name.startswith("_") or not hasattr(native.Kernels, name):
        raise AttributeError(f"there is no CPU kernel {name!r}")
    kernel = getattr(native.Kernels, name)
    globals()[name] = lambda *args: kernel(active, threads(), *args)
    return globals()[name]
