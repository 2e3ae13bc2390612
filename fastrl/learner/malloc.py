"""Spares the CPU's backward pass fresh pages, each of which costs a fault."""

import contextlib
from collections.abc import Iterator

from fastrl.ops import backends

_users: set[object] = set()


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Has malloc keep what is freed, since every backward pass needs what the last one gave back."""
    if backends.obstacle("cpu", "cpu") is not None:
        yield
        return
    native, user = backends.kernels("cpu").native, object()
    _users.add(user)
    native.keep_freed_memory(True)
    try:
        yield
    finally:
        _users.remove(user)
        if not _users:
            native.keep_freed_memory(False)


def return_freed_memory() -> None:
    """Makes room for the engine's cache, which cannot reuse what the backward pass has freed."""
    if backends.obstacle("cpu", "cpu") is None:
        backends.kernels("cpu").native.return_freed_memory()
