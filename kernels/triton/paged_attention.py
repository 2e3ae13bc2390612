"""Attention over the paged cache, in parts that merge by log-sum-exp.

For decoding, one pass reads each group's shared pages once, for all of its rows and query heads. Another
reads each row's own pages, beside the first where the GPU allows, and then takes in what that found. Where
rows are few, both split their keys among programs. The number of splits follows from tensor shapes and their
bounds from tensor contents, so a captured graph adapts to the lengths that it is replayed with. A prompt's
rows go in large tiles, unsplit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fastrl_triton import flash
from fastrl_triton.launch import can_overlap, cdiv, launch, multiprocessors, power_of_two
from fastrl_triton.numerics import INF, LOG2_E, LOWEST, narrow

MAX_GROUP_ROWS = 16
MAX_TILE_ROWS = 64
MAX_SPLITS = 32
# Below this, a part costs about as much to write and merge as to compute.
LEAST_SPLIT_KEYS = tl.constexpr(128)
# Whose keys a program reads: one row's own, those that a group shares, or all those of a tile of a prompt.
OWN, SHARED, PREFILL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Tuning(NamedTuple):
    queries: int  # the most in a program, at heads of size 128
    keys: int  # in a block
    warps: int
    stages: int
    programs: int = 0  # for each SM; keys are split until there are this many


# The fastest of a sweep on an H100, for heads of size 128.
TUNING = {
    OWN.value: Tuning(16, 32, 2, 2, 3),
    SHARED.value: Tuning(64, 64, 4, 2, 1),
    PREFILL.value: Tuning(64, 64, 4, 2),
}


@triton.jit(do_not_specialize=["table_stride", "window", "first_part", "parts"])
def _attend_kernel(
    q, keys, values, page_table, sequences, positions, shared_pages, groups, part_out, part_lse, out, sinks,
    table_stride, window, first_part, parts, rate,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, MODE: tl.constexpr,
    TILES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """With `out`, it takes in the parts before `first_part` and finishes. Without, it writes a part."""
    RATIO: tl.constexpr = HEADS // KV_HEADS
    if OVERLAP and MODE == SHARED:
        gdc_launch_dependents()
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS % TILES
    owner, split = tl.program_id(0) // (KV_HEADS * TILES), tl.program_id(1)
    first_row, count = owner, 1
    if MODE != OWN:
        first_row, count = tl.load(groups + 2 * owner), tl.load(groups + 2 * owner + 1)
    if tile * BLOCK_M >= count * RATIO:
        return

    lanes = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = lanes < count * RATIO
    rows = first_row + lanes // RATIO
    shared = 0 if shared_pages is None else tl.load(shared_pages + first_row) * PAGE
    if MODE == OWN:
        stop = tl.load(positions + first_row) + 1
        start = tl.maximum(stop - window, shared)
    else:
        newest = tl.load(positions + rows, live, other=0)
        oldest = newest + 1 - window
        stop = shared if MODE == SHARED else tl.max(newest, 0) + 1
        start = tl.maximum(tl.min(tl.where(live, oldest, stop), 0), 0)
    if out is None:
        share = tl.maximum(tl.cdiv(stop - start, tl.num_programs(1) * BLOCK_N) * BLOCK_N, LEAST_SPLIT_KEYS)
        start += split * share
        stop = tl.minimum(start + share, stop)

    queries = rows.to(tl.int64) * HEADS + kv_head * RATIO + lanes % RATIO
    busy = tl.where(start < stop, live, False)
    query = flash.load_vectors(q + queries * D, busy, D, BLOCK_D)
    page_table += tl.load(sequences + first_row).to(tl.int64) * table_stride
    top, total, acc = flash.begin(query)
    # A block's pages are looked up a turn early, so that the pipeline's stages all go to keys and values.
    offsets = tl.arange(0, BLOCK_N)
    pages = tl.load(page_table + (start + offsets) // PAGE, start + offsets < stop, other=0)
    for block in range(start, stop, BLOCK_N):
        # Slots that no row attends to are masked at the load: a weight of 0 would not cancel a NaN.
        seen = block + offsets
        inside = seen < stop
        slots = ((pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE + seen % PAGE) * D
        pages = tl.load(page_table + (seen + BLOCK_N) // PAGE, seen + BLOCK_N < stop, other=0)
        k = flash.load_vectors(keys + slots, inside, D, BLOCK_D)
        v = flash.load_vectors(values + slots, inside, D, BLOCK_D)
        sees = inside[None, :]
        if MODE != OWN:
            sees &= seen[None, :] >= oldest[:, None]
        if MODE == PREFILL:
            sees &= seen[None, :] <= newest[:, None]
        top, total, acc = flash.absorb(top, total, acc, query, k, v, sees, rate)

    if OVERLAP and MODE == OWN:  # also for whichever kernel follows, which waits only for this one
        gdc_wait()
    if out is None:
        result, lse = flash.finish(top, total, acc)
        part = queries * parts + first_part + split
        tl.store(part_lse + part, lse, live)
        flash.store_vectors(part_out + part * D, result, busy, D)
    else:
        if part_out is not None:
            for earlier in range(0, tl.where(shared > 0, first_part, 0)):
                part = queries * parts + earlier
                lse = tl.load(part_lse + part, live, other=-INF)
                vectors = flash.load_vectors(part_out + part * D, lse != -INF, D, BLOCK_D)
                new_top = tl.maximum(top, lse)
                weight, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
                top, total = new_top, total * decay + weight
                acc = acc * decay[:, None] + weight[:, None] * vectors
        if sinks is not None:
            sink = tl.load(sinks + kv_head * RATIO + lanes % RATIO) * LOG2_E
            new_top = tl.maximum(top, sink)
            decay = tl.exp2(top - new_top)
            total, acc = total * decay + tl.exp2(sink - new_top), acc * decay[:, None]
        result, _ = flash.finish(top, total, acc)
        flash.store_vectors(out + queries * D, result, live, D)


@triton.jit(do_not_specialize=["shared_parts", "parts"])
def _merge_kernel(
    part_out, part_lse, positions, shared_pages, out, sinks, shared_parts, parts,
    D: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    query = row * tl.num_programs(1) + tl.program_id(1)
    # Nothing wrote the shared parts of a row that is in no group.
    first = tl.where(tl.load(shared_pages + row) > 0, 0, shared_parts)
    first = tl.where(tl.load(positions + row) < 0, parts, first)

    top, total = tl.full((), LOWEST, tl.float32), tl.full((), 0.0, tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + tl.program_id(1)) * LOG2_E, total + 1
    acc = tl.full((BLOCK_D,), 0.0, tl.float32)
    for start in range(first, parts, BLOCK_P):
        at = query * parts + start + tl.arange(0, BLOCK_P)
        lse = tl.load(part_lse + at, start + tl.arange(0, BLOCK_P) < parts, other=-INF)
        vectors = flash.load_vectors(part_out + at * D, lse != -INF, D, BLOCK_D)
        new_top = tl.maximum(top, tl.max(lse, 0))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 0)
        acc = acc * decay + tl.sum(weights[:, None] * vectors, 0)
    dims = tl.arange(0, BLOCK_D)
    merged = narrow(acc * tl.where(total == 0, 0.0, 1 / total), out.dtype.element_ty)
    tl.store(out + query * D + dims, merged, dims < D)


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    shared_pages: Tensor,
    groups: Tensor,
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    (rows, heads, head_size), kv_heads = q.shape, keys.shape[1]
    if rows == 0:
        return
    window = _reach(window, keys, page_table)
    own_splits = _splits(OWN.value, rows * kv_heads, window, q.device)
    # `groups` is sized for the worst case, so guess from the rows how many of its entries are in use.
    busy_groups = min(len(groups), cdiv(rows, 8))
    shared_splits = _splits(SHARED.value, busy_groups * kv_heads, window, q.device) if busy_groups else 0
    parts = shared_splits + (own_splits if own_splits > 1 else 0)
    part_out = q.new_empty((rows, heads, parts, head_size), dtype=torch.float32) if parts else None
    part_lse = q.new_empty((rows, heads, parts), dtype=torch.float32) if parts else None

    inputs = (q, keys, values, page_table, sequences, positions, shared_pages if shared_splits else None)
    if shared_splits:
        _attend(
            SHARED.value,
            inputs,
            groups,
            (part_out, part_lse, None, None),
            scale,
            window,
            0,
            parts,
            shared_splits,
        )
    outputs = (part_out, part_lse, *((out, sinks) if own_splits == 1 else (None, None)))
    _attend(OWN.value, inputs, None, outputs, scale, window, shared_splits, parts, own_splits)
    if own_splits > 1:
        merge = (part_out, part_lse, positions, shared_pages, out, sinks, shared_splits, parts, head_size)
        block_d = power_of_two(head_size, 16)
        launch(_merge_kernel, (rows, heads), *merge, BLOCK_P=8, BLOCK_D=block_d, num_warps=cdiv(block_d, 128))


def prefill_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    tiles: Tensor,
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    inputs = (q, keys, values, page_table, sequences, positions, None)
    _attend(
        PREFILL.value,
        inputs,
        tiles,
        (None, None, out, sinks),
        scale,
        _reach(window, keys, page_table),
        0,
        0,
        1,
    )


def _reach(window: int, keys: Tensor, page_table: Tensor) -> int:
    capacity = page_table.shape[1] * keys.shape[2]
    return min(window or capacity, capacity)


def _attend(
    mode: int,
    inputs: tuple[Any, ...],
    groups: Tensor | None,
    outputs: tuple[Tensor | None, ...],
    scale: float | None,
    window: int,
    first_part: int,
    parts: int,
    splits: int,
) -> None:
    q, keys, _, page_table, *_ = inputs
    (rows, heads, head_size), (_, kv_heads, page_size, _), tuning = q.shape, keys.shape, TUNING[mode]
    queries = (1, MAX_GROUP_ROWS, MAX_TILE_ROWS)[mode] * heads // kv_heads
    block_d = power_of_two(head_size, 16)
    if q.dtype == torch.float32:
        tuning = Tuning(16, 32, 4, 2)
    # Larger heads need the registers and the shared memory.
    shrink = cdiv(block_d, 128)
    block_m = max(16, min(power_of_two(queries), tuning.queries // shrink))
    tiles = cdiv(queries, block_m)
    rate = flash.score_rate(head_size) if scale is None else scale * LOG2_E.value
    sizes = (page_table.stride(0), window, first_part, parts, rate)
    shape = (
        heads,
        kv_heads,
        page_size,
        head_size,
        mode,
        tiles,
        block_m,
        max(16, tuning.keys // shrink),
        block_d,
    )
    grid = ((rows if groups is None else len(groups)) * tiles * kv_heads, splits)
    overlap = inputs[-1] is not None and can_overlap(q.device)  # only then is there a shared pass
    options = {"OVERLAP": overlap, "num_warps": max(tuning.warps, 2 * shrink), "num_stages": tuning.stages}
    options |= {"launch_pdl": True} if overlap and mode == OWN.value else {}
    launch(_attend_kernel, grid, *inputs, groups, *outputs, *sizes, *shape, **options)


def _splits(mode: int, programs: int, longest: int, device: torch.device) -> int:
    wanted = cdiv(TUNING[mode].programs * multiprocessors(device), programs)
    return max(1, min(wanted, longest // LEAST_SPLIT_KEYS.value, MAX_SPLITS))
