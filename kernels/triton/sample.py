"""Sampling without a sort.

The first kernel weighs each chunk of the vocabulary. The second picks a chunk, then a token in it, so an
unfiltered row is read once. Top-k and top-p each come down to a floor on the logits, found by radix search.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import INF, LN_2, LOG2_E, LOWEST

# SplitMix64's constants.
GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
MIX_1 = tl.constexpr(0xBF58476D1CE4E5B9)
MIX_2 = tl.constexpr(0x94D049BB133111EB)

# How many leading bits tell two logits apart once they are float32, rounded up to whole passes.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return x ^ (x >> 31)


@triton.jit
def _uniform(seed, counter):
    bits = _mix(_mix(seed.to(tl.uint64) + GOLDEN) + (counter.to(tl.uint64) + 1) * GOLDEN)
    return (bits >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _rate(temperature):
    """Turns a difference of logits into a base-2 exponent. It stays finite, so the top token weighs 1."""
    return tl.minimum(LOG2_E / tl.where(temperature == 0, 1.0, temperature), -LOWEST)


@triton.jit
def _load_chunk(row, chunk, CHUNK: tl.constexpr):
    logits, stride, vocab = row
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits + columns.to(tl.int64) * stride, columns < vocab, other=-INF).to(tl.float32)


@triton.jit
def _float_ranked(rank):
    """The float32 at place `rank` of 2^32 in ascending order; -inf for the NaNs that come before it."""
    bits = tl.where(rank >> 31 != 0, rank, ~tl.maximum(rank, 0x7FFFFF)).to(tl.int32)
    return tl.where(rank >> 31 != 0, bits & 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _find_floor(row, chunks, goal, top, rate, BY_MASS: tl.constexpr, BITS: tl.constexpr, CHUNK: tl.constexpr):
    """A floor that keeps the fewest tokens whose count, or mass, reaches `goal`. A pass settles two bits."""
    rank = tl.full((), 0, tl.int64)
    step = tl.full((), 1 << 30, tl.int64)
    while step >= (1 << (32 - BITS)):
        low, middle, high = (
            _float_ranked(rank + step),
            _float_ranked(rank + 2 * step),
            _float_ranked(rank + 3 * step),
        )
        zeros = tl.zeros((CHUNK,), tl.float32)
        over_low, over_middle, over_high = zeros, zeros, zeros
        for chunk in tl.range(0, chunks, num_stages=3):
            x = _load_chunk(row, chunk, CHUNK)
            weight = tl.exp2((x - top) * rate) if BY_MASS else 1.0
            over_low = tl.where(x >= low, over_low + weight, over_low)
            over_middle = tl.where(x >= middle, over_middle + weight, over_middle)
            over_high = tl.where(x >= high, over_high + weight, over_high)
        sums = (tl.sum(over_low, 0), tl.sum(over_middle, 0), tl.sum(over_high, 0))
        exact = False
        for i in tl.static_range(3):
            rank += tl.where(sums[i] >= goal, step, 0)
            exact |= sums[i] == goal
        step = tl.where(exact, 0, step >> 2)  # further bits would keep the same tokens
    return tl.where(goal > 0, tl.minimum(_float_ranked(rank), top), top)


@triton.jit
def _surviving_mass(x, floor, min_p, top, rate):
    mass = tl.exp2((x - top) * rate)
    return tl.where((x >= floor) & (mass >= min_p), mass, 0.0)


@triton.jit
def _weigh_survivors(row, chunks, floor, min_p, top, rate, CHUNK: tl.constexpr, CHUNKS: tl.constexpr):
    masses = tl.zeros((CHUNKS,), tl.float32)
    for chunk in tl.range(0, chunks, num_stages=3):
        mass = tl.sum(_surviving_mass(_load_chunk(row, chunk, CHUNK), floor, min_p, top, rate), 0)
        masses = tl.where(tl.arange(0, CHUNKS) == chunk, mass, masses)
    return masses


@triton.jit
def _invert(masses, target):
    """The first place whose running sum passes `target`. Whatever the rounding, it is one that has mass."""
    places = tl.arange(0, masses.shape[0])
    passed = (tl.cumsum(masses.to(tl.float64), 0) > target) & (masses > 0)
    return tl.min(tl.where(passed, places, tl.max(tl.where(masses > 0, places, 0), 0)), 0)


@triton.jit
def _weigh_kernel(logits, strides, vocab, settings, summaries, CHUNK: tl.constexpr):
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x = _load_chunk((logits + index * strides[0], strides[1], vocab), chunk, CHUNK)
    top = tl.maximum(tl.max(x, 0), LOWEST)
    summaries += 2 * (index * tl.num_programs(1) + chunk)
    tl.store(summaries, top)
    tl.store(summaries + 1, tl.sum(tl.exp2((x - top) * _rate(tl.load(settings + 4 * index))), 0))


@triton.jit
def _draw_kernel(
    logits, strides, vocab, settings, summaries, seeds, counters, tokens, logp,
    BITS: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    logits += index * strides[0]
    row = (logits, strides[1], vocab)
    settings += 4 * index
    temperature, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    rate = _rate(temperature)

    chunks = (vocab + CHUNK - 1) // CHUNK
    places = tl.arange(0, CHUNKS)
    summaries += 2 * (index * chunks + places)
    tops = tl.load(summaries, places < chunks, other=-INF)
    top = tl.max(tops, 0)
    masses = tl.load(summaries + 1, places < chunks, other=0.0) * tl.exp2((tops - top) * rate)
    total = tl.sum(masses, 0)
    # Settings on a GPU arrive unchecked; these would leave no token to draw.
    valid = (total > 0) & (temperature >= 0) & (rate > 0) & (top_p >= 0) & (min_p <= 1)

    floor = tl.full((), -INF, tl.float32)
    draw = _uniform(tl.load(seeds + index), tl.load(counters + index))
    if temperature == 0:  # the first token that ties with the top
        floor, masses, draw = top, tl.where(tops == top, masses, 0.0), draw * 0
    elif valid:
        kept = total
        if (top_k >= 1) & (top_k < vocab):
            floor = _find_floor(row, chunks, tl.floor(top_k), top, rate, False, BITS, CHUNK)
            if top_p < 1:
                kept = tl.sum(_weigh_survivors(row, chunks, floor, 0.0, top, rate, CHUNK, CHUNKS), 0)
        if top_p < 1:
            floor = tl.maximum(floor, _find_floor(row, chunks, top_p * kept, top, rate, True, BITS, CHUNK))
        if (floor > -INF) | (min_p > 0):
            masses = _weigh_survivors(row, chunks, floor, min_p, top, rate, CHUNK, CHUNKS)

    # In float64, since a token's share of a large vocabulary is not far above float32's rounding.
    wide = masses.to(tl.float64)
    target = draw * tl.sum(wide, 0)
    chunk = _invert(masses, target)
    target -= tl.sum(tl.where(places < chunk, wide, 0.0), 0)
    token = chunk * CHUNK + _invert(
        _surviving_mass(_load_chunk(row, chunk, CHUNK), floor, min_p, top, rate), target
    )
    picked = tl.load(logits + token.to(tl.int64) * strides[1], token < vocab, other=0.0).to(tl.float32)
    tl.store(tokens + index, tl.where(valid, token, -1))
    tl.store(logp + index, tl.where(valid, (picked - top) * rate * LN_2 - tl.log(total), float("nan")))


def sample(
    logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor, tokens: Tensor, logp: Tensor
) -> None:
    rows, vocab = logits.shape
    chunk, warps = (512, 1) if vocab <= 2048 else (4096, 8)
    chunks = cdiv(vocab, chunk)
    args = (logits, logits.stride(), vocab, settings, logp.new_empty((rows, chunks, 2)))
    launch(_weigh_kernel, (rows, chunks), *args, chunk, num_warps=warps)
    sizes = (_SIGNIFICANT_BITS[logits.dtype], chunk, power_of_two(chunks, 64))
    launch(_draw_kernel, (rows,), *args, seeds, counters, tokens, logp, *sizes, num_warps=2 * warps)
