"""What the log-prob kernels share, whether their logits come from memory or from a matrix product.

Part of a row is summed up as (top, total, moment): its largest logit, and with d = (logit - top) * rate in
base 2, the sums of 2^d and of d * 2^d. A NaN or +inf logit makes `total` NaN; a row of -inf leaves it 0.
"""

import triton
import triton.language as tl

from fastrl_triton.numerics import INF, LN_2, LOG2_E, tanh

IGNORED = tl.constexpr(-100)
UNDERFLOW = tl.constexpr(-200.0)  # 2^this is 0; it stands in for -inf where 0 * -inf would give NaN


def cap_of(scale: float, softcap: float) -> float | None:
    """The bound on unscaled logits. None compiles the tanh away."""
    return softcap / scale if softcap else None


@triton.jit
def soft_cap(x, cap):
    if cap is not None:
        x = cap * tanh(x * (1 / cap))
    return x


@triton.jit
def rebase(total, moment, gap):
    """The sums as they would be under a top that is higher by -gap, in base 2."""
    gap = tl.maximum(gap, UNDERFLOW)
    decay = tl.exp2(gap)
    return total * decay, moment * decay + total * (gap * decay)


@triton.jit
def store_row(outputs, row, token, vocab, picked, top, total, moment, scale, WITH_ENTROPY: tl.constexpr):
    logp, entropy, stats = outputs
    scored = token != IGNORED
    log_total = tl.log(total)
    score = tl.where((token >= 0) & (token < vocab), (picked - top) * scale - log_total, float("nan"))
    tl.store(logp + row, tl.where(scored, score, 0.0))
    tl.store(entropy + row, tl.where(scored & WITH_ENTROPY, log_total - moment * LN_2 / total, 0.0))
    tl.store(stats + 2 * row, tl.where(scored, top, 0.0))
    tl.store(stats + 2 * row + 1, tl.where(scored, log_total, 0.0))


@triton.jit
def load_row(tokens, entropy, stats, grad_logp, grad_entropy, row, vocab):
    """Whether a row has any gradient, and the terms from which `logit_gradient` makes it."""
    token = tl.load(tokens + row)
    top, log_total = tl.load(stats + 2 * row), tl.load(stats + 2 * row + 1)
    pull = tl.where((token >= 0) & (token < vocab), tl.load(grad_logp + row), 0.0)
    live = pull != 0
    spread, push = tl.zeros_like(pull), pull
    if grad_entropy is not None:
        spread = tl.load(grad_entropy + row)
        push += spread * tl.load(entropy + row)
        live |= spread != 0
    live &= (token != IGNORED) & (tl.abs(log_total) < INF)
    return live, (token.to(tl.int32), top, log_total, pull, push, spread)


@triton.jit
def logit_gradient(x, columns, terms, scale, cap, WITH_ENTROPY: tl.constexpr):
    """The gradient in the raw logit, from the capped logit `x`."""
    token, top, log_total, pull, push, spread = terms
    log_p = (x - top) * scale - log_total
    if WITH_ENTROPY:
        push += spread * tl.maximum(log_p, UNDERFLOW)
    grad = (tl.where(columns == token, pull, 0.0) - tl.exp2(log_p * LOG2_E) * push) * scale
    if cap is not None:
        saturation = x * (1 / cap)
        grad *= 1 - saturation * saturation
    return grad
