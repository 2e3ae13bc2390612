"""Log-probabilities and entropy from logits: one read forward, one read and one write backward."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch
from fastrl_triton.numerics import INF, LOG2_E, LOWEST, narrow
from fastrl_triton.softmax import (
    IGNORED,
    UNDERFLOW,
    cap_of,
    load_row,
    logit_gradient,
    rebase,
    soft_cap,
    store_row,
)


@triton.jit(do_not_specialize=["inner"])
def _forward_kernel(
    logits, strides, inner, vocab, tokens, outputs, scale, cap, WITH_ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row // inner * strides[0] + row % inner * strides[1]
    token = tl.load(tokens + row)
    picked = tl.load(logits + token * strides[2], (token >= 0) & (token < vocab), other=0.0).to(tl.float32)
    rate = scale * LOG2_E

    # Only the maximum crosses lanes inside the loop, and the next block is in flight while it does.
    lanes = tl.arange(0, BLOCK)
    top = tl.full((), LOWEST, tl.float32)
    total, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    ahead = tl.load(logits + lanes.to(tl.int64) * strides[2], lanes < vocab, other=-INF)
    for start in range(0, tl.where(token == IGNORED, 0, vocab), BLOCK):
        x = ahead.to(tl.float32)
        columns = start + BLOCK + lanes
        ahead = tl.load(logits + columns.to(tl.int64) * strides[2], columns < vocab, other=-INF)
        if cap is not None:
            x = tl.where(start + lanes < vocab, soft_cap(x, cap), -INF)
        new_top = tl.maximum(top, tl.max(x, 0))
        total, moment = rebase(total, moment, (top - new_top) * rate)
        top = new_top
        gap = (x - top) * rate
        mass = tl.exp2(gap)
        total += mass
        if WITH_ENTROPY:
            moment += mass * tl.maximum(gap, UNDERFLOW)
    total, moment = tl.sum(total, 0), tl.sum(moment, 0) if WITH_ENTROPY else 0.0
    store_row(outputs, row, token, vocab, soft_cap(picked, cap), top, total, moment, scale, WITH_ENTROPY)


@triton.jit(do_not_specialize=["inner"])
def _backward_kernel(
    logits, strides, inner, vocab, tokens, entropy, stats, grad_logp, grad_entropy, grad, scale, cap,
    BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = (vocab + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks
    logits += (row // inner).to(tl.int64) * strides[0] + (row % inner).to(tl.int64) * strides[1]
    row = row.to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live, terms = load_row(tokens, entropy, stats, grad_logp, grad_entropy, row, vocab)
    # A lane reads only the place that it writes, so `grad` may be `logits`.
    x = tl.load(logits + columns.to(tl.int64) * strides[2], columns < tl.where(live, vocab, 0), other=0.0)
    slope = logit_gradient(
        soft_cap(x.to(tl.float32), cap), columns, terms, scale, cap, grad_entropy is not None
    )
    slope = narrow(tl.where(live, slope, 0.0), grad.dtype.element_ty)
    tl.store(grad + row * vocab + columns, slope, columns < vocab)


def logprobs_forward(
    logits: Tensor,
    tokens: Tensor,
    logp: Tensor,
    entropy: Tensor,
    stats: Tensor,
    scale: float,
    softcap: float,
    with_entropy: bool,
) -> None:
    outer, inner, vocab = logits.shape
    args = (logits, logits.stride(), inner, vocab, tokens, (logp, entropy, stats))
    settings = (scale, cap_of(scale, softcap), with_entropy)
    launch(_forward_kernel, (outer * inner,), *args, *settings, **_tiling(vocab))


def logprobs_backward(
    logits: Tensor,
    tokens: Tensor,
    entropy: Tensor,
    stats: Tensor,
    grad_logp: Tensor,
    grad_entropy: Tensor | None,
    grad: Tensor,
    scale: float,
    softcap: float,
) -> None:
    outer, inner, vocab = logits.shape
    tiling = _tiling(vocab)
    grid = (outer * inner * cdiv(vocab, tiling["BLOCK"]),)
    args = (logits, logits.stride(), inner, vocab, tokens, entropy, stats, grad_logp, grad_entropy, grad)
    launch(_backward_kernel, grid, *args, scale, cap_of(scale, softcap), **tiling)


def _tiling(vocab: int) -> dict[str, int]:
    """16 logits a thread: two 16-byte loads or more in flight, with registers for three programs an SM."""
    return {"BLOCK": 512, "num_warps": 1} if vocab <= 2048 else {"BLOCK": 4096, "num_warps": 8}
