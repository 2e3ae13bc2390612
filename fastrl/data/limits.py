"""How large a data set may be. All of it is read into memory."""

from typing import Any

MAX_BYTES = 2**30
MAX_COLUMNS = 256  # absent cells are filled in, so rows with keys of their own would take quadratic space
MAX_DEPTH = 32


def check_size(name: str, size_bytes: int, *, so_far: bool = False) -> None:
    """Refuse data past the limit. `so_far` says that only a part of it has been counted."""
    if size_bytes > MAX_BYTES:
        size = f"{'at least ' * so_far}{size_bytes:,} bytes"
        raise ValueError(f"{name} holds {size} and the limit is {MAX_BYTES:,}; train on a part of it")


def check_depth(source: str, value: Any) -> None:
    """Refuse nesting that would overflow the stack of whatever copies or prints it later."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (c for node in level for c in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
        if not level:
            return
    raise ValueError(f"{source}: nested more than {MAX_DEPTH} levels deep")
