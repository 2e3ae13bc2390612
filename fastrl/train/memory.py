"""Spares the CPU's backward pass fresh pages, each of which costs a fault."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from fastrl.ops import backends

_LINE = 16  # floats


@contextlib.contextmanager
def recycling_memory() -> Iterator[None]:
    """Every backward pass needs the memory that the last one freed."""
    native = backends.kernels("cpu").native
    native.keep_freed_memory(True)
    try:
        yield
    finally:
        native.keep_freed_memory(False)


def return_freed_memory() -> None:
    """Makes room for the KV cache, which cannot reuse what the backward pass has freed."""
    if backends.obstacle("cpu", "cpu") is None:
        backends.kernels("cpu").native.return_freed_memory()


def place_gradients(parameters: Sequence[Tensor], spare: Sequence[Tensor]) -> None:
    """Gives each parameter that fits a zero gradient inside the flat float32 tensors `spare`."""
    free = list(spare)
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        size = parameter.numel()
        fitting = [i for i, block in enumerate(free) if len(block) >= size and block.dtype == parameter.dtype]
        if fitting and parameter.is_contiguous():
            i = min(fitting, key=lambda i: len(free[i]))
            parameter.grad = free[i][:size].view_as(parameter).zero_()
            free[i] = free[i][size + -size % _LINE :]
