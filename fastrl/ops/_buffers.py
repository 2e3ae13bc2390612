"""Large CPU outputs in recycled memory.

malloc maps fresh pages for each large block, and faulting them in takes longer than a kernel needs to fill
them. So the last two are kept when their tensors die, marked so that the system may take them back.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

SMALLEST = 32 << 20  # bytes; malloc recycles smaller blocks itself

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`."""
    count = math.prod(shape)
    if type(like) not in (Tensor, torch.nn.Parameter) or not like.is_cpu or count * dtype.itemsize < SMALLEST:
        return like.new_empty(shape, dtype=dtype)
    block = _take(count * dtype.itemsize)
    lease = memoryview(block)  # torch holds this until the storage dies
    weakref.finalize(lease, _give_back, block).atexit = False
    storage = torch.frombuffer(lease, dtype=dtype, count=count).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]


def drop_spare() -> None:
    _spare.clear()


def _take(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        while not size <= len(block := _spare.pop()) <= 2 * size:
            pass
        return block
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes for a gradient") from error


def _give_back(block: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # without MADV_FREE the block is not kept
        block.madvise(mmap.MADV_FREE)
        _spare.append(block)
