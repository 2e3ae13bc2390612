"""The gated delta rule over a packed tree, a chunk of rows at a time. reference/delta_net.py defines it.

Only the states pass from chunk to chunk. One kernel walks each tree for them, forward or backward, and all
other work runs on every chunk at once. What passes between the kernels is float32.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch, power_of_two
from fastrl_triton.numerics import dot, narrow

CHUNK = tl.constexpr(32)


@triton.jit
def _rows(chunks, chunk):
    """The chunk's rows as a column, and which of them exist."""
    steps = tl.arange(0, CHUNK)[:, None]
    return (tl.load(chunks + 4 * chunk) + steps).to(tl.int64), steps < tl.load(chunks + 4 * chunk + 1)


@triton.jit
def _gates(beta, decay, rows, live, head, HEADS: tl.constexpr):
    """As columns: beta, and the running sum of the decay. Then that sum's last value."""
    steps = tl.load(decay + rows * HEADS + head, live, other=0.0)
    return tl.load(beta + rows * HEADS + head, live, other=0.0), tl.cumsum(steps, 0), tl.sum(steps)


@triton.jit
def _faded(total):
    """How much of what row j wrote is left at row i."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.exp(tl.where(j <= i, total - tl.trans(total), -1e4))


@triton.jit
def _unit(mixed, stride, rows, live, head, part, S):
    """The queries (part 0) or keys (part 1) at length 1, and the factor that made them so."""
    dims = tl.arange(0, S.BLOCK_K)[None, :]
    at = (part * S.KEY_HEADS + head // (S.HEADS // S.KEY_HEADS)) * S.K
    x = tl.load(mixed + rows * stride + at + dims, live & (dims < S.K), other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    return x * scale, scale


@triton.jit
def _values_at(rows, live, head, block, stride, S):
    dims = block * S.BLOCK_V + tl.arange(0, S.BLOCK_V)[None, :]
    return rows * stride + head * S.V + dims, live & (dims < S.V)


@triton.jit
def _state_at(chunk, head, block, S):
    """Where a block of the state after `chunk` is. For chunk -1 nothing is inside."""
    keys, dims = tl.arange(0, S.BLOCK_K)[:, None], block * S.BLOCK_V + tl.arange(0, S.BLOCK_V)[None, :]
    at = ((chunk.to(tl.int64) * S.HEADS + head) * S.K + keys) * S.V + dims
    return at, (at >= 0) & (keys < S.K) & (dims < S.V)


@triton.jit
def _square_at(chunk, head, HEADS: tl.constexpr):
    cells = tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return (chunk.to(tl.int64) * HEADS + head) * CHUNK * CHUNK + cells


@triton.jit
def _squares_kernel(mixed, stride, beta, decay, chunks, inverses, weights, S):
    """What does not depend on the state: each chunk's inverse for the solve, and its outputs' weights."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    rows, live = _rows(chunks, chunk)
    rate, total, _ = _gates(beta, decay, rows, live, head, S.HEADS)
    q, k = _unit(mixed, stride, rows, live, head, 0, S)[0], _unit(mixed, stride, rows, live, head, 1, S)[0]
    i, j, faded = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], _faded(total)
    at = _square_at(chunk, head, S.HEADS)
    tl.store(weights + at, dot(q, tl.trans(k), None, S.TF32) * faded * S.SCALE)
    lower = tl.where(j < i, rate * faded * dot(k, tl.trans(k), None, S.TF32), 0.0)
    # Each round joins the inverses of two blocks on the diagonal into that of a block of twice the size.
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 5):
        between = tl.where((i >> level) ^ (j >> level) == 1, lower, 0.0)
        inverse -= dot(dot(inverse, between, None, S.TF32), inverse, None, S.TF32)
    tl.store(inverses + at, inverse)


@triton.jit
def _states_kernel(mixed, stride, beta, decay, chunks, roots, inverses, states, updates, S):
    tree, head, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    for chunk in range(tl.load(roots + tree), tl.load(roots + tree + 1)):
        chunk += 0 * tree  # a tensor under the interpreter too
        rows, live = _rows(chunks, chunk)
        rate, total, last = _gates(beta, decay, rows, live, head, S.HEADS)
        k = _unit(mixed, stride, rows, live, head, 1, S)[0]
        at, inside = _state_at(tl.load(chunks + 4 * chunk + 2), head, block, S)
        state = tl.load(states + at, inside, other=0.0)
        at, inside = _values_at(rows, live, head, block, stride, S)
        errors = tl.load(mixed + 2 * S.KEY_HEADS * S.K + at, inside, other=0.0).to(tl.float32)
        errors -= tl.exp(total) * dot(k, state, None, S.TF32)
        written = dot(tl.load(inverses + _square_at(chunk, head, S.HEADS)), rate * errors, None, S.TF32)
        at, inside = _values_at(rows, live, head, block, S.HEADS * S.V, S)
        tl.store(updates + at, written, inside)
        state = dot(tl.trans(k), written * tl.exp(last - total), state * tl.exp(last), S.TF32)
        at, inside = _state_at(chunk, head, block, S)
        tl.store(states + at, state, inside)
        tl.debug_barrier()  # other threads of this program read it next


@triton.jit
def _outputs_kernel(mixed, stride, beta, decay, chunks, weights, states, updates, out, S):
    chunk, head, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, live = _rows(chunks, chunk)
    total = _gates(beta, decay, rows, live, head, S.HEADS)[1]
    q = _unit(mixed, stride, rows, live, head, 0, S)[0]
    at, inside = _state_at(tl.load(chunks + 4 * chunk + 2), head, block, S)
    result = dot(q, tl.load(states + at, inside, other=0.0), None, S.TF32) * (tl.exp(total) * S.SCALE)
    at, inside = _values_at(rows, live, head, block, S.HEADS * S.V, S)
    own = tl.load(weights + _square_at(chunk, head, S.HEADS))
    result = dot(own, tl.load(updates + at, inside, other=0.0), result, S.TF32)
    tl.store(out + at, narrow(result, out.dtype.element_ty), inside)


@triton.jit
def _state_gradients_kernel(
    mixed, stride, beta, decay, chunks, roots, inverses, weights, grad_out, of_states, of_sides,
    S,
):  # fmt: skip
    """`of_states` begins at 0, and children add to their parent's. `of_sides` is of the solve's input."""
    tree, head, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    end = tl.load(roots + tree + 1)
    for back in range(end - tl.load(roots + tree)):
        chunk = end - 1 - back
        rows, live = _rows(chunks, chunk)
        rate, total, last = _gates(beta, decay, rows, live, head, S.HEADS)
        k, square = _unit(mixed, stride, rows, live, head, 1, S)[0], _square_at(chunk, head, S.HEADS)
        at, inside = _state_at(chunk, head, block, S)
        of_state = tl.load(of_states + at, inside, other=0.0)
        at, inside = _values_at(rows, live, head, block, S.HEADS * S.V, S)
        upstream = tl.load(grad_out + at, inside, other=0.0).to(tl.float32)
        of_updates = dot(k, of_state, None, S.TF32) * tl.exp(last - total)
        of_updates = dot(tl.trans(tl.load(weights + square)), upstream, of_updates, S.TF32)
        of_side = dot(tl.trans(tl.load(inverses + square)), of_updates, None, S.TF32)
        tl.store(of_sides + at, of_side, inside)
        of_state = dot(tl.trans(k), -rate * tl.exp(total) * of_side, of_state * tl.exp(last), S.TF32)
        q = _unit(mixed, stride, rows, live, head, 0, S)[0]
        of_state = dot(tl.trans(q), upstream * (tl.exp(total) * S.SCALE), of_state, S.TF32)
        at, inside = _state_at(tl.load(chunks + 4 * chunk + 2), head, block, S)
        tl.store(of_states + at, tl.load(of_states + at, inside, other=0.0) + of_state, inside)
        tl.debug_barrier()


@triton.jit
def _gradients_kernel(
    mixed, stride, beta, decay, chunks, states, updates, grad_out, of_states, of_sides,
    grad_mixed, grad_stride, of_units, grad_beta, grad_decay, S,
):  # fmt: skip
    """`of_units` [T, 2, heads, K] gets each head's share of the gradients of its queries and keys."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    rows, live = _rows(chunks, chunk)
    rate, total, last = _gates(beta, decay, rows, live, head, S.HEADS)
    of_q, of_k = tl.zeros((CHUNK, S.BLOCK_K), tl.float32), tl.zeros((CHUNK, S.BLOCK_K), tl.float32)
    through_end = tl.zeros((CHUNK, S.BLOCK_K), tl.float32)
    of_qk, of_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    of_rate, of_last = tl.zeros((CHUNK, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for block in range(tl.cdiv(S.V, S.BLOCK_V)):
        at, inside = _values_at(rows, live, head, block, S.HEADS * S.V, S)
        upstream = tl.load(grad_out + at, inside, other=0.0).to(tl.float32)
        written, of_side = tl.load(updates + at, inside, other=0.0), tl.load(of_sides + at, inside, other=0.0)
        of_qk = dot(upstream, tl.trans(written), of_qk, S.TF32)
        of_kk = dot(of_side, tl.trans(written), of_kk, S.TF32)
        at, inside = _values_at(rows, live, head, block, stride, S)
        values = tl.load(mixed + 2 * S.KEY_HEADS * S.K + at, inside, other=0.0).to(tl.float32)
        of_rate += tl.sum(of_side * values, 1)[:, None]
        at, inside = _values_at(rows, live, head, block, grad_stride, S)
        of_values = narrow(rate * of_side, grad_mixed.dtype.element_ty)
        tl.store(grad_mixed + 2 * S.KEY_HEADS * S.K + at, of_values, inside)
        cells, exists = _state_at(tl.load(chunks + 4 * chunk + 2), head, block, S)
        state = tl.load(states + cells, exists, other=0.0)
        of_q, of_k = dot(upstream, tl.trans(state), of_q, S.TF32), dot(of_side, tl.trans(state), of_k, S.TF32)
        cells, exists = _state_at(chunk, head, block, S)
        of_state = tl.load(of_states + cells, exists, other=0.0)
        through_end = dot(written, tl.trans(of_state), through_end, S.TF32)
        of_last += tl.sum(state * of_state)

    q, q_scale = _unit(mixed, stride, rows, live, head, 0, S)
    k, k_scale = _unit(mixed, stride, rows, live, head, 1, S)
    i, j, faded = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], _faded(total)
    of_q, of_k = of_q * (tl.exp(total) * S.SCALE), of_k * -tl.exp(total)
    through_end *= tl.exp(last - total)
    recalled, moved = tl.sum(of_k * k, 1)[:, None], tl.sum(through_end * k, 1)[:, None]
    of_qk, of_kk = of_qk * faded * S.SCALE, tl.where(j < i, -of_kk * faded, 0.0)
    both = of_kk * dot(k, tl.trans(k), None, S.TF32)
    tl.store(grad_beta + rows * S.HEADS + head, of_rate + recalled + tl.sum(both, 1)[:, None], live)
    pairs = tl.where(j < i, rate * both + of_qk * dot(q, tl.trans(k), None, S.TF32), 0.0)
    of_total = (tl.sum(of_q * q, 1) + tl.sum(pairs, 1) - tl.sum(pairs, 0))[:, None] + rate * recalled
    # A row's decay counts in the sums of all rows from it on, and fades what the rows before it wrote.
    of_decay = tl.sum(tl.where(i >= j, of_total, moved), 0)[:, None] + of_last * tl.exp(last)
    tl.store(grad_decay + rows * S.HEADS + head, of_decay, live)

    of_kk *= rate
    of_q = dot(of_qk, k, of_q, S.TF32)
    of_k = dot(tl.trans(of_qk), q, rate * of_k + through_end, S.TF32)
    of_k = dot(of_kk + tl.trans(of_kk), k, of_k, S.TF32)
    dims = tl.arange(0, S.BLOCK_K)[None, :]
    places, exists = of_units + (rows * 2 * S.HEADS + head) * S.K + dims, live & (dims < S.K)
    tl.store(places, (of_q - q * tl.sum(of_q * q, 1)[:, None]) * q_scale, exists)
    tl.store(places + S.HEADS * S.K, (of_k - k * tl.sum(of_k * k, 1)[:, None]) * k_scale, exists)


class _Sizes(NamedTuple):
    """The kernels' argument `S`."""

    KEY_HEADS: int
    HEADS: int
    K: int
    V: int
    BLOCK_K: int
    BLOCK_V: int
    SCALE: float
    TF32: bool  # which holds more than the half precision that the inputs came in


class _Run:
    """The states after each chunk, and what each row writes: both passes begin with them."""

    def __init__(
        self,
        mixed: Tensor,
        beta: Tensor,
        decay: Tensor,
        chunks: Tensor,
        roots: Tensor,
        key_heads: int,
        size: int,
    ) -> None:
        heads = beta.shape[1]
        keys = (mixed.shape[1] - heads * size) // (2 * key_heads)
        blocks = (power_of_two(keys, 16), min(32, power_of_two(size, 16)))
        self.sizes = _Sizes(key_heads, heads, keys, size, *blocks, keys**-0.5, mixed.dtype != torch.float32)
        self.inputs = (mixed, mixed.stride(0), beta, decay, chunks)
        self.by_chunk = (len(chunks), heads, cdiv(size, blocks[1]))
        self.by_tree = (len(roots) - 1, *self.by_chunk[1:])
        self.inverses, self.weights = (beta.new_empty(len(chunks), heads, CHUNK.value**2) for _ in range(2))
        self.states = beta.new_empty(len(chunks), heads, keys, size)
        self.updates = beta.new_empty(len(mixed), heads, size)
        self.launch(_squares_kernel, self.by_chunk[:2], self.inverses, self.weights)
        self.launch(_states_kernel, self.by_tree, roots, self.inverses, self.states, self.updates)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
        # With one stage, no load of a state is moved ahead of the store that it must follow.
        launch(
            kernel,
            grid,
            *self.inputs,
            *args,
            _Sizes(*map(tl.constexpr, self.sizes)),
            num_warps=8,
            num_stages=1,
        )


def delta_rule_forward(
    mixed: Tensor, beta: Tensor, decay: Tensor, chunks: Tensor, roots: Tensor, out: Tensor, key_heads: int
) -> None:
    run = _Run(mixed, beta, decay, chunks, roots, key_heads, out.shape[2])
    run.launch(_outputs_kernel, run.by_chunk, run.weights, run.states, run.updates, out)


def delta_rule_backward(
    mixed: Tensor,
    beta: Tensor,
    decay: Tensor,
    chunks: Tensor,
    roots: Tensor,
    grad_out: Tensor,
    grad_mixed: Tensor,
    grad_beta: Tensor,
    grad_decay: Tensor,
    key_heads: int,
) -> None:
    run = _Run(mixed, beta, decay, chunks, roots, key_heads, grad_out.shape[2])
    passed = (grad_out, torch.zeros_like(run.states), torch.empty_like(run.updates))
    run.launch(_state_gradients_kernel, run.by_tree, roots, run.inverses, run.weights, *passed)
    of_units = beta.new_empty(len(mixed), 2 * key_heads, run.sizes.HEADS // key_heads, run.sizes.K)
    results = (grad_mixed, grad_mixed.stride(0), of_units, grad_beta, grad_decay)
    run.launch(_gradients_kernel, run.by_chunk[:2], run.states, run.updates, *passed, *results)
    grad_mixed[:, : 2 * key_heads * run.sizes.K] = of_units.sum(2).flatten(1)
