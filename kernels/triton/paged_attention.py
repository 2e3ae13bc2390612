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
# Below this, a part costs about as much to write and merge as to compute.
LEAST_SPLIT_KEYS = tl.constexpr(128)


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
    share = tl.maximum(tl.cdiv(stop - start, tl.num_programs(2) * BLOCK_N) * BLOCK_N, LEAST_SPLIT_KEYS)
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
    D: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    query = row * tl.num_programs(1) + tl.program_id(1)
    # Nothing wrote the shared parts of a row that is in no group.
    written = tl.where(tl.load(shared_pages + row) > 0, parts, own_parts)
    written = tl.where(tl.load(positions + row) < 0, 0, written)

    top, total = tl.full((), LOWEST, tl.float32), tl.full((), 0.0, tl.float32)
    acc = tl.full((BLOCK_D,), 0.0, tl.float32)
    for start in range(0, written, BLOCK_P):
        at = query * parts + start + tl.arange(0, BLOCK_P)
        lse = tl.load(part_lse + at, start + tl.arange(0, BLOCK_P) < written, other=-INF)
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
) -> None:
    (rows, heads, head_size), (_, kv_heads, page_size, _) = q.shape, keys.shape
    if rows == 0:
        return
    ratio, capacity = heads // kv_heads, page_table.shape[1] * page_size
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

    for owners, splits, first_part in ((groups, shared_splits, own_splits), (None, own_splits, 0)):
        programs, queries = (rows, ratio) if owners is None else (len(owners), MAX_GROUP_ROWS * ratio)
        tile = _tiling(queries, head_size, q.dtype)
        layout = (page_table, sequences, positions, shared_pages if shared_splits else None, owners)
        sizes = (page_table.shape[1], window, first_part, parts, flash.score_rate(head_size))
        args = (q, keys, values, *layout, part_out, part_lse, *sizes, heads, kv_heads, page_size, head_size)
        launch(_attend_kernel, (programs * tile["TILES"], kv_heads, splits), *args, **tile, num_stages=3)
    if parts > 1:
        merge = (part_out, part_lse, positions, shared_pages, out, own_splits, parts, head_size)
        block_d = tile["BLOCK_D"]
        launch(_merge_kernel, (rows, heads), *merge, BLOCK_P=8, BLOCK_D=block_d, num_warps=cdiv(block_d, 128))


def _tiling(queries: int, head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """Up to 32 KB of keys and values a step, and fewer where many queries need the registers."""
    block_d = power_of_two(head_size, 16)
    if dtype == torch.float32:
        block_m, block_n = 16, 32 if block_d <= 128 else 16
    else:
        block_m = min(power_of_two(queries, 16), 64 if block_d <= 128 else 32)
        block_n = 64 if block_d <= 128 and block_m * block_d <= 4096 else 32
    return {"TILES": cdiv(queries, block_m), "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_D": block_d}


def _splits(programs: int, longest: int, device: torch.device) -> int:
    """Enough for four programs an SM, which is about what keeps its memory pipeline full."""
    wanted = cdiv(4 * multiprocessors(device), programs)
    return max(1, min(wanted, longest // LEAST_SPLIT_KEYS.value, MAX_SPLITS))
