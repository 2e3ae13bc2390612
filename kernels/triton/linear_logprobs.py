"""Log-probabilities from hidden states. Each tile of logits is reduced in the registers that computed it."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, multiprocessors
from fastrl_triton.matmul import locate_tile, product_tile, tiling
from fastrl_triton.numerics import INF, LOG2_E, LOWEST
from fastrl_triton.softmax import UNDERFLOW, cap_of, rebase, soft_cap, store_row

_WAVES = 16  # programs per SM, so that the last, partly filled wave is a small share of the time
_LEAST_SPLITS = 32  # so that the programs of a wave share few enough hidden rows for L2 to hold them


@triton.jit
def logits_tile(
    hidden, hidden_strides, weight, weight_strides, bias, rows, count, columns, vocab, width, cap,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Capped logits [rows, columns]. `weight` is [H, V]."""
    inside = columns < vocab
    x = product_tile(
        hidden, hidden_strides, rows, rows < count, weight, weight_strides, columns, inside, 0, width, BLOCK_K
    )
    if cap is not None:
        x = tl.where(tl.abs(x) < INF, x, float("nan"))  # or the cap would hide an infinite hidden state
    if bias is not None:
        x += tl.load(bias + columns, inside, other=0.0).to(tl.float32)[None, :]
    return soft_cap(x, cap)


@triton.jit(do_not_specialize=["count", "splits", "tiles_per_split"])
def _split_kernel(
    hidden, hidden_strides, weight, weight_strides, bias, tokens, picked, parts, count, vocab, width, splits,
    tiles_per_split, scale, cap,
    WITH_ENTROPY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row_tile, split = locate_tile(tl.cdiv(count, BLOCK_M), splits)
    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = tl.load(tokens + rows, rows < count, other=-1).to(tl.int32)
    first = split * tiles_per_split * BLOCK_N
    stop = tl.minimum(first + tiles_per_split * BLOCK_N, vocab)
    rate = scale * LOG2_E

    top = tl.full((BLOCK_M,), LOWEST, tl.float32)
    total, moment, chosen = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    for start in range(first, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        x = logits_tile(
            hidden, hidden_strides, weight, weight_strides, bias, rows, count, columns, vocab, width, cap,
            BLOCK_K,
        )  # fmt: skip
        x = tl.where(columns[None, :] < vocab, x, -INF)
        chosen += tl.sum(tl.where(columns[None, :] == token[:, None], x, 0.0), 1)
        new_top = tl.maximum(top, tl.max(x, 1))
        total, moment = rebase(total, moment, (top - new_top) * rate)
        top = new_top
        gap = (x - top[:, None]) * rate
        mass = tl.exp2(gap)
        total += tl.sum(mass, 1)
        if WITH_ENTROPY:
            moment += tl.sum(mass * tl.maximum(gap, UNDERFLOW), 1)

    tl.store(picked + rows, chosen, (token >= first) & (token < stop))
    parts += rows.to(tl.int64) * 3 * splits + split
    tl.store(parts, top, rows < count)
    tl.store(parts + splits, total, rows < count)
    tl.store(parts + 2 * splits, moment, rows < count)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge_kernel(
    parts, tokens, picked, outputs, count, vocab, splits, scale,
    WITH_ENTROPY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Lanes past the end repeat the last row, and store the same values again.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), count - 1)
    lanes = tl.arange(0, BLOCK)[None, :]
    parts += rows[:, None] * 3 * splits + lanes
    rate = scale * LOG2_E
    top = tl.full((ROWS,), LOWEST, tl.float32)
    for start in range(0, splits, BLOCK):
        top = tl.maximum(top, tl.max(tl.load(parts + start, start + lanes < splits, other=LOWEST), 1))
    total, moment = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, splits, BLOCK):
        inside = start + lanes < splits
        part_total, part_moment = rebase(
            tl.load(parts + splits + start, inside, other=0.0),
            tl.load(parts + 2 * splits + start, inside, other=0.0),
            (tl.load(parts + start, inside, other=LOWEST) - top[:, None]) * rate,
        )
        total += part_total
        moment += part_moment
    token = tl.load(tokens + rows)
    chosen = tl.load(picked + rows, (token >= 0) & (token < vocab), other=0.0)
    store_row(
        outputs, rows, token, vocab, chosen, top, tl.sum(total, 1), tl.sum(moment, 1), scale, WITH_ENTROPY
    )


def linear_logprobs_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    logp: Tensor,
    entropy: Tensor,
    stats: Tensor,
    scale: float,
    softcap: float,
    with_entropy: bool,
) -> None:
    count, (vocab, width) = hidden.shape[0], weight.shape
    tile = tiling(hidden, weight)
    row_tiles, column_tiles = cdiv(count, tile["BLOCK_M"]), cdiv(vocab, tile["BLOCK_N"])
    programs = _WAVES * multiprocessors(hidden.device)
    tiles_per_split = max(1, min(row_tiles * column_tiles // programs, column_tiles // _LEAST_SPLITS))
    splits = cdiv(column_tiles, tiles_per_split)
    picked, parts = logp.new_empty(count), logp.new_empty((count, 3, splits))

    bias = None if bias is None else bias.contiguous()
    layer = (hidden, hidden.stride(), weight, weight.stride()[::-1], bias)
    sizes = (count, vocab, width, splits, tiles_per_split)
    settings = (scale, cap_of(scale, softcap), with_entropy)
    launch(_split_kernel, (row_tiles * splits,), *layer, tokens, picked, parts, *sizes, *settings, **tile)
    args = (parts, tokens, picked, (logp, entropy, stats), count, vocab, splits, scale, with_entropy)
    launch(_merge_kernel, (cdiv(count, 8),), *args, ROWS=8, BLOCK=128)
