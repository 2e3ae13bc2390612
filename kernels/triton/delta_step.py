"""The gated delta net over the engine's states. A program walks one sequence's rows, however many they are.

A strip of a head's state stays in registers for the whole walk, so memory sees it once each way.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import narrow

_STRIP = 32  # columns of a state
_CHANNELS = 256


@triton.jit
def _load_run(runs, positions):
    run = runs + 5 * tl.program_id(0)
    first, count, snapshot_rows = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 3)
    slot, snapshot = tl.load(run + 2).to(tl.int64), tl.load(run + 4).to(tl.int64)
    return first, count, slot, snapshot_rows, snapshot, tl.load(positions + first) > 0


@triton.jit
def _inputs(qkv, past, rows, inside, resumes, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """Rows of the convolution's input. Negative ones come from the history, which ends at `past`."""
    new = tl.load(qkv + rows * WIDTH, inside & (rows >= 0), other=0.0).to(tl.float32)
    return new + tl.load(past + rows * CHANNELS, tl.where(resumes, inside & (rows < 0), False), other=0.0)


@triton.jit
def _convolve_kernel(
    qkv, conv, positions, runs, history, out, slot_stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_PAST: tl.constexpr,
):  # fmt: skip
    first, count, slot, snapshot_rows, snapshot, resumes = _load_run(runs, positions)
    if count == 0:
        return
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = channels < CHANNELS
    qkv, out = qkv + first * WIDTH + channels, out + first * CHANNELS + channels
    history += (TAPS - 1) * CHANNELS + channels
    past = history + slot * slot_stride
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        inside = live & (rows < count)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(conv + channels * TAPS + tap, live, other=0.0)
            total += weight * _inputs(qkv, past, rows + (tap + 1 - TAPS), inside, resumes, WIDTH, CHANNELS)
        tl.store(out + rows * CHANNELS, narrow(total * tl.sigmoid(total), out.dtype.element_ty), inside)

    back = tl.arange(0, BLOCK_PAST)[:, None] + (1 - TAPS)
    kept = live & (back < 0)
    if snapshot_rows > 0:
        earlier = _inputs(qkv, past, snapshot_rows + back, kept, resumes, WIDTH, CHANNELS)
        tl.store(history + snapshot * slot_stride + back * CHANNELS, earlier, kept)
    last = _inputs(qkv, past, count + back, kept, resumes, WIDTH, CHANNELS)
    tl.debug_barrier()  # other threads may still be reading the old history
    tl.store(past + back * CHANNELS, last, kept)


@triton.jit
def _load_token(q, v, b, row, wanted, in_keys, in_values, WIDTH, CHANNELS, KEYS, HEADS):
    in_keys, in_values = tl.where(wanted, in_keys, False), tl.where(wanted, in_values, False)
    query = tl.load(q + row * CHANNELS, in_keys, other=0.0)
    key = tl.load(q + row * CHANNELS + KEYS, in_keys, other=0.0)
    value = tl.load(v + row * CHANNELS, in_values, other=0.0)
    raw_beta, raw_decay = (
        tl.load(b + row * WIDTH, wanted, other=0.0),
        tl.load(b + row * WIDTH + HEADS, wanted, other=0.0),
    )
    return query, key, value, raw_beta, raw_decay


@triton.jit
def _softplus(x):
    """Far below 0, 1 + exp(x) would lose the digits that a slow decay consists of."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _recur_kernel(
    qkv, convolved, a_log, dt_bias, positions, runs, states, out, slot_stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = (CHANNELS - HEADS * V) // 2
    first, count, slot, snapshot_rows, snapshot, resumes = _load_run(runs, positions)
    if count == 0:
        return
    head = tl.program_id(1)
    keys, columns = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_keys, in_values = keys < K, columns < V
    inside = in_keys[:, None] & in_values[None, :]
    states += (head * K + keys[:, None]) * V + columns[None, :]
    state = tl.load(states + slot * slot_stride, tl.where(resumes, inside, False), other=0.0)

    q = convolved + first * CHANNELS + head // (HEADS * K // KEYS) * K + keys
    v = convolved + first * CHANNELS + 2 * KEYS + head * V + columns
    b = qkv + first * WIDTH + CHANNELS + HEADS * V + head
    out += (first * HEADS + head) * V + columns
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    # Each token is loaded a turn early, or every turn would wait for memory.
    next_q, next_k, next_v, next_b, next_a = _load_token(
        q, v, b, 0, count > 0, in_keys, in_values, WIDTH, CHANNELS, KEYS, HEADS
    )
    for row in range(0, count):
        query, key, value = next_q.to(tl.float32), next_k.to(tl.float32), next_v.to(tl.float32)
        beta, decay = (
            tl.sigmoid(next_b.to(tl.float32)),
            tl.exp(rate * _softplus(next_a.to(tl.float32) + bias)),
        )
        next_q, next_k, next_v, next_b, next_a = _load_token(
            q, v, b, row + 1, row + 1 < count, in_keys, in_values, WIDTH, CHANNELS, KEYS, HEADS
        )
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * K)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        state *= decay
        state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))[None, :]
        read = tl.sum(state * query[:, None], 0)
        tl.store(out + row * (HEADS * V), narrow(read, out.dtype.element_ty), in_values)
        if row + 1 == snapshot_rows:
            tl.store(states + snapshot * slot_stride, state, inside)
    tl.store(states + slot * slot_stride, state, inside)


@triton.jit
def _gate_kernel(
    z, norm, out, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, V: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    inside = (heads < HEADS) & (columns < V)
    out += (row * HEADS + heads) * V + columns
    read = tl.load(out, inside, other=0.0).to(tl.float32)
    gate = tl.load(z + row * WIDTH + heads * V + columns, inside, other=0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / V + eps)
    read *= tl.load(norm + columns, columns < V, other=0.0) * gate * tl.sigmoid(gate)
    tl.store(out, narrow(read, out.dtype.element_ty), inside)


def delta_step(
    qkv: Tensor,
    conv: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: Tensor,
    positions: Tensor,
    runs: Tensor,
    states: Tensor,
    history: Tensor,
    convolved: Tensor,
    out: Tensor,
    eps: float,
) -> None:
    (rows, width), (channels, taps), (_, heads, key_size, value_size) = qkv.shape, conv.shape, states.shape
    tile = (1 if rows <= len(runs) else 8, _CHANNELS, power_of_two(taps - 1))
    args = (qkv, conv, positions, runs, history, convolved, history.stride(0), width, channels, taps)
    launch(_convolve_kernel, (len(runs), cdiv(channels, _CHANNELS)), *args, *tile)

    strip = min(_STRIP, power_of_two(value_size))
    args = (qkv, convolved, a_log, dt_bias, positions, runs, states, out, states.stride(0), width, channels)
    grid = (len(runs), heads, cdiv(value_size, strip))
    launch(_recur_kernel, grid, *args, heads, key_size, value_size, power_of_two(key_size), strip)

    args = (qkv[:, channels:], norm, out, eps, width, heads, value_size)
    launch(_gate_kernel, (rows, cdiv(heads, 8)), *args, 8, power_of_two(value_size))
