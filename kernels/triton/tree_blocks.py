"""Which blocks of a packed tree can see which.

A program of the attention kernels keeps one block of tokens and streams others past it. Three numbers per
streamed block tell it which to skip, and it takes the rest in unbroken runs, whose loads can be pipelined.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch

SCAN = tl.constexpr(128)  # blocks examined at once
FAR = tl.constexpr(1 << 30)

Summaries = dict[int, tuple[Tensor, ...]]  # of one forest, by the size of their blocks


@triton.jit
def visible(query, query_position, key, key_position, key_end, window):
    sees = (key <= query) & (query < key_end)
    if window is not None:
        sees &= query_position - key_position < window
    return sees


@triton.jit
def _first_run(wanted, blocks, cursor, stop):
    """The first unbroken run of wanted blocks. If there is none, an empty one where the scan goes on."""
    limit = tl.minimum(cursor + SCAN, stop)
    first = tl.min(tl.where(wanted, blocks, limit), 0)
    return first, tl.min(tl.where(~wanted & (blocks > first), tl.minimum(blocks, limit), limit), 0)


@triton.jit
def next_key_run(summary, cursor, stop, first_query, lowest_position, window):
    """The next key blocks in [cursor, stop) that a block of queries may see."""
    reach, highest, _, _ = summary
    blocks = cursor + tl.arange(0, SCAN)
    wanted = tl.load(reach + blocks, blocks < stop, other=0) > first_query
    if window is not None:
        wanted &= lowest_position - tl.load(highest + blocks, blocks < stop, other=0) < window
    return _first_run(wanted, blocks, cursor, stop)


@triton.jit
def next_query_run(summary, cursor, stop, highest_position, window):
    """The next query blocks that may see a block of keys. Only a window breaks a subtree's run."""
    first = cursor
    if window is not None:
        _, _, lowest, _ = summary
        blocks = cursor + tl.arange(0, SCAN)
        near = tl.load(lowest + blocks, blocks < stop, other=FAR) - highest_position < window
        first, stop = _first_run(near & (blocks < stop), blocks, cursor, stop)
    return first, stop


@triton.jit(do_not_specialize=["length"])
def _summary_kernel(
    positions, subtree_end, reach, highest, lowest, length, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    blocks = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens = tl.minimum(blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], length - 1)
    position = tl.load(positions + tokens)
    inside = blocks * BLOCK < length
    tl.store(reach + blocks, tl.max(tl.load(subtree_end + tokens), 1), inside)
    tl.store(highest + blocks, tl.max(position, 1), inside)
    tl.store(lowest + blocks, tl.min(position, 1), inside)


def summarise(
    positions: Tensor, subtree_end: Tensor, block: int, known: Summaries | None
) -> tuple[Tensor, ...]:
    """For each block: its furthest subtree end, highest and lowest position, and where its tree starts."""
    known = {} if known is None else known
    if block not in known:
        known[block] = _summary(positions, subtree_end, block)
    return known[block]


def _summary(positions: Tensor, subtree_end: Tensor, block: int) -> tuple[Tensor, ...]:
    length = len(positions)
    blocks = cdiv(length, block)
    reach, highest, lowest = (positions.new_empty(blocks) for _ in range(3))
    launch(
        _summary_kernel,
        (cdiv(blocks, 16),),
        positions,
        subtree_end,
        reach,
        highest,
        lowest,
        length,
        16,
        block,
    )
    starts = torch.arange(0, length, block, dtype=torch.int32, device=positions.device)
    return (
        reach,
        highest,
        lowest,
        torch.searchsorted(reach.cummax(0).values, starts, right=True, out_int32=True),
    )
