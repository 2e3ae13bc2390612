"""CPU outputs in recycled memory.

malloc maps fresh pages for each large block, and faulting them in takes longer than a kernel needs to fill
them. So the last two are kept when their tensors die, marked so that the system may take them back.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends

SMALLEST = 32 << 20  # bytes; malloc recycles smaller blocks itself
SMALLEST_HOLE = 256 << 10  # that is worth avoiding

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`."""
    count = math.prod(shape)
    if not _is_plain(like) or count * dtype.itemsize < SMALLEST:
        return like.new_empty(shape, dtype=dtype)
    block = _take(count * dtype.itemsize)
    lease = memoryview(block)  # torch holds this until the storage dies
    weakref.finalize(lease, _give_back, block).atexit = False
    return _tensor_in(lease, shape, dtype)


def activation(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """The same, for what each layer of a pass makes anew.

    glibc cannot reuse one of torch's aligned blocks for the next of its size, so layers would leave holes.
    """
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if not _is_plain(like) or size < SMALLEST_HOLE or backends.obstacle("cpu", "cpu"):
        return like.new_empty(shape, dtype=dtype)
    return _tensor_in(backends.kernels("cpu").native.Block(size), shape, dtype)


def drop_spare() -> None:
    _spare.clear()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu


def _tensor_in(memory: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).resize_(*shape)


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
