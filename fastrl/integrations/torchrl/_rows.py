"""TorchRL's ragged batches are lazy stacks, so they are read and built one conversation at a time."""

import math
from collections.abc import Sequence
from typing import Any

from tensordict import lazy_stack


def rows_of(data: Any) -> list[Any]:
    return [row for part in data.unbind(0) for row in rows_of(part)] if data.batch_dims else [data]


def stacked(rows: list[Any], shape: Sequence[int]) -> Any:
    """The inverse of `rows_of`."""
    if not shape:
        return rows[0]
    size = math.prod(shape[1:])
    return lazy_stack([stacked(rows[start : start + size], shape[1:]) for start in range(0, len(rows), size)])
