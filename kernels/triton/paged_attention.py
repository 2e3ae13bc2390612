"""Attention over the paged cache, in parts that merge by log-sum-exp.

One pass reads each group's shared pages once, for all of its rows and query heads. Another reads each row's
own pages. Both split their keys among programs. The number of splits follows from tensor shapes and their
bounds from tensor contents, so a captured graph adapts to the lengths that it is replayed with.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton import flash
from fastrl_triton.launch import cdiv, launch, multiprocessors, power_of_two
from fastrl_triton.numerics import INF, LOWEST, narrow

MAX_GROUP_ROWS = 16
MAX_SPLITS = 32
LEAST_SPLIT_KEYS = tl.constexpr(
    128
)  # below this, a part costs about as much to write and merge as to compute


@triton.jit(do_not_specialize=["table_width", "window", "first_part", "parts"])
def _attend_kernel(
    q, keys, values, page_table, sequences, positions, shared_pages, groups, part_out, part_lse, table_width,
    window, first_part, parts, rate,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, TILES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """With `groups`, a group's rows on its shared pages; without, one row on the rest of its pages."""
    RATIO: tl.constexpr = HEADS // KV_HEADS
    tile, owner = tl.program_id(0) % TILES, tl.program_id(0) // TILES
    kv_head, split = tl.program_id(1), tl.program_id(2)
    first_row, count = owner, 1
    if groups is not None:
        first_row, count = tl.load(groups + 2 * owner), tl.load(groups + 2 * owner + 1)
    if tile * BLOCK_M >= count * RATIO:
        return

    lanes = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = lanes < count * RATIO
    rows = first_row + lanes // RATIO
    shared = 0 if shared_pages is None else tl.load(shared_pages + first_row) * PAGE
    if groups is not None:
        oldest = tl.load(positions + rows, live, other=0) + 1 - window
        start, stop = tl.maximum(tl.min(tl.where(live, oldest, shared), 0), 0), shared
    else:
        stop = tl.load(positions + first_row) + 1
        start = tl.maximum(stop - window, shared)
    share = (
        tl.cdiv(tl.maximum(tl.cdiv(stop - start, tl.num_programs(2)), LEAST_SPLIT_KEYS), BLOCK_N) * BLOCK_N
    )
    start += split * share
    stop = tl.minimum(start + share, stop)

    queries = rows.to(tl.int64) * HEADS + kv_head * RATIO + lanes % RATIO
    busy = tl.where(start < stop, live, False)
    query = flash.load_vectors(q + queries * D, busy, D, BLOCK_D)
    page_table += tl.load(sequences + first_row).to(tl.int64) * table_width
    top, total, acc = flash.begin(query)
    for block in range(start, stop, BLOCK_N):
        # Slots that no row attends to are masked at the load: a weight of 0 would not cancel a NaN.
        seen = block + tl.arange(0, BLOCK_N)
        inside = seen < stop
        pages = tl.load(page_table + seen // PAGE, inside, other=0).to(tl.int64)
        slots = ((pages * KV_HEADS + kv_head) * PAGE + seen % PAGE) * D
        k = flash.load_vectors(keys + slots, inside, D, BLOCK_D)
        v = flash.load_vectors(values + slots, inside, D, BLOCK_D)
        sees = inside[None, :]
        if groups is not None:
            sees &= seen[None, :] >= oldest[:, None]
        top, total, acc = flash.absorb(top, total, acc, query, k, v, sees, rate)

    out, lse = flash.finish(top, total, acc)
    part = queries * parts + first_part + split
    if part_lse is not None:
        tl.store(part_lse + part, lse, live)
        live = busy
    flash.store_vectors(part_out + part * D, out, live, D)


@triton.jit(do_not_specialize=["own_parts", "parts"])
def _merge_kernel(
    part_out, part_lse, positions, shared_pages, out, own_parts, parts,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    dims = tl.arange(0, BLOCK_D)[None, None, :]
    queries = row * HEADS + heads
    # Nothing wrote the shared parts of a row that is in no group.
    written = tl.where(tl.load(shared_pages + row) > 0, parts, own_parts)
    written = tl.where(tl.load(positions + row) < 0, 0, written)

    top = tl.full((BLOCK_H, 1, 1), LOWEST, tl.float32)
    total, acc = tl.full((BLOCK_H, 1, 1), 0.0, tl.float32), tl.full((BLOCK_H, 1, BLOCK_D), 0.0, tl.float32)
    for start in range(0, written, BLOCK_P):
        part = start + tl.arange(0, BLOCK_P)[None, :, None]
        at = queries * parts + part
        lse = tl.load(part_lse + at, (heads < HEADS) & (part < written), other=-INF)
        vectors = tl.load(part_out + at * D + dims, (lse != -INF) & (dims < D), other=0.0)
        new_top = tl.maximum(top, tl.max(lse, 1, keep_dims=True))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = acc * decay + tl.sum(weights * vectors, 1, keep_dims=True)
        top = new_top
    merged = narrow(tl.where(total == 0, 0.0, acc / total), out.dtype.element_ty)
    tl.store(out + queries * D + dims, merged, (heads < HEADS) & (dims < D))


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
) -> None:
    (rows, heads, head_size), (_, kv_heads, page_size, _) = q.shape, keys.shape
    if rows == 0:
        return
    ratio, block_d = heads // kv_heads, power_of_two(head_size, 16)
    capacity = page_table.shape[1] * page_size
    window = min(window or capacity, capacity)
    own_splits = _splits(rows * kv_heads, window, q.device)
    # `groups` is sized for the worst case, so guess from the rows how many of its entries are in use.
    busy_groups = min(len(groups), cdiv(rows, 8))
    shared_splits = _splits(2 * busy_groups * kv_heads, window, q.device) if busy_groups else 0
    parts = own_splits + shared_splits
    part_out, part_lse = out, None
    if parts > 1:
        part_out = q.new_empty((rows, heads, parts, head_size), dtype=torch.float32)
        part_lse = part_out.new_empty((rows, heads, parts))

    def attend(owners: Tensor | None, most_rows: int, splits: int, first_part: int) -> None:
        widest = 16 if q.dtype == torch.float32 else 64 if block_d <= 128 else 32
        block_m = min(power_of_two(most_rows * ratio, 16), widest)
        block_n = max(16, min(64, 16384 // (block_d * q.itemsize**2 // 2)))
        tiles = cdiv(most_rows * ratio, block_m)
        grid = ((rows if owners is None else len(owners)) * tiles, kv_heads, splits)
        layout = (page_table, sequences, positions, shared_pages if shared_splits else None, owners)
        sizes = (page_table.shape[1], window, first_part, parts, flash.score_rate(head_size))
        shape = (heads, kv_heads, page_size, head_size, tiles, block_m, block_n, block_d)
        launch(
            _attend_kernel, grid, q, keys, values, *layout, part_out, part_lse, *sizes, *shape, num_stages=3
        )

    attend(groups, MAX_GROUP_ROWS, shared_splits, own_splits)
    attend(None, 1, own_splits, 0)
    if parts > 1:
        args = (part_out, part_lse, positions, shared_pages, out, own_splits, parts, heads, head_size)
        launch(_merge_kernel, (rows, cdiv(heads, 4)), *args, BLOCK_H=4, BLOCK_P=8, BLOCK_D=block_d)


def _splits(programs: int, longest: int, device: torch.device) -> int:
    """Enough for four programs an SM, which is about what keeps its memory pipeline full."""
    wanted = cdiv(4 * multiprocessors(device), programs)
    return max(1, min(wanted, longest // LEAST_SPLIT_KEYS.value, MAX_SPLITS))
