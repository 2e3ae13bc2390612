"""The clipped policy loss, its gradient and its metrics in one pass over a row."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import launch
from fastrl_triton.numerics import clamp, expm1, load_actions, load_flags

MAX_LOG_RATIO = tl.constexpr(20.0)


@triton.jit
def _load_factor(factors, row, at, inside, acts, PER_TOKEN: tl.constexpr):
    return (
        load_actions(factors + at, inside, acts) if PER_TOKEN else tl.where(acts, tl.load(factors + row), 0.0)
    )


@triton.jit
def _mean_drift(logp, old_logp, mask, row, length, BLOCK: tl.constexpr):
    drift, tokens = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        inside = start + tl.arange(0, BLOCK) < length
        at = row * length + start + tl.arange(0, BLOCK)
        acts = load_flags(mask, at, inside, True)
        drift += load_actions(logp + at, inside, acts) - load_actions(old_logp + at, inside, acts)
        tokens += acts.to(tl.float32)
    return tl.sum(drift, 0) / tl.maximum(tl.sum(tokens, 0), 1.0)


@triton.jit
def _kl_and_slope(gap, ESTIMATOR: tl.constexpr):
    if ESTIMATOR == 1:
        kl, slope = gap, tl.full(gap.shape, 1.0, tl.float32)
    elif ESTIMATOR == 2:
        kl, slope = gap * gap / 2, gap
    else:
        held = clamp(gap, -MAX_LOG_RATIO, MAX_LOG_RATIO)
        growth = expm1(-held)
        kl, slope = growth + held, tl.where(tl.abs(gap) > MAX_LOG_RATIO, 0.0, -growth)
    return kl, slope


@triton.jit
def _policy_loss_kernel(
    logp, old_logp, advantages, ref_logp, weights, mask, loss, counts, grad, length, low, high, dual_clip,
    kl_coef, ESTIMATOR: tl.constexpr, SEQUENCE_RATIO: tl.constexpr, TOKEN_ADVANTAGES: tl.constexpr,
    TOKEN_WEIGHTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if SEQUENCE_RATIO:
        mean_drift = _mean_drift(logp, old_logp, mask, row, length, BLOCK)
    zeros = tl.zeros((BLOCK,), tl.float32)
    losses, tokens, clips, dual_clips, lags, kls = zeros, zeros, zeros, zeros, zeros, zeros
    for start in range(0, length, BLOCK):
        inside = start + tl.arange(0, BLOCK) < length
        at = row * length + start + tl.arange(0, BLOCK)
        acts = load_flags(mask, at, inside, True)
        new = load_actions(logp + at, inside, acts)
        drift = new - load_actions(old_logp + at, inside, acts)
        advantage = _load_factor(advantages, row, at, inside, acts, TOKEN_ADVANTAGES)

        log_ratio = tl.where(acts, mean_drift, 0.0) if SEQUENCE_RATIO else drift
        ratio = tl.exp(clamp(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))
        plain, bounded = -advantage * ratio, -advantage * clamp(ratio, low, high)
        clipped = bounded > plain
        dual_clipped = (advantage < 0) & (ratio > dual_clip)
        term = tl.where(dual_clipped, -advantage * dual_clip, tl.where(clipped, bounded, plain))
        slope = tl.where(clipped | dual_clipped | (tl.abs(log_ratio) > MAX_LOG_RATIO), 0.0, plain)
        if weights is not None:
            weight = _load_factor(weights, row, at, inside, acts, TOKEN_WEIGHTS)
            term, slope = term * weight, slope * weight
        if ref_logp is not None:
            kl, kl_slope = _kl_and_slope(new - load_actions(ref_logp + at, inside, acts), ESTIMATOR)
            kls += kl
            if kl_coef != 0:
                term, slope = term + kl_coef * kl, slope + kl_coef * kl_slope

        tl.store(grad + at, tl.where(acts, slope, 0.0), inside)
        losses += term
        tokens += acts.to(tl.float32)
        clips += clipped.to(tl.float32)
        dual_clips += dual_clipped.to(tl.float32)
        lags -= drift

    tl.store(loss + row, tl.sum(losses, 0))
    columns = (tokens, clips, dual_clips, lags, kls)
    for column in tl.static_range(5):
        tl.store(counts + 5 * row + column, tl.sum(columns[column], 0))


def policy_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    ref_logp: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    loss: Tensor,
    counts: Tensor,
    grad: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float,
    kl_coef: float,
    kl_estimator: int,
    sequence_ratio: bool,
) -> None:
    rows, length = logp.shape
    tensors = (logp, old_logp, advantages, ref_logp, weights, mask, loss, counts, grad)
    settings = (
        1.0 - clip_low,
        1.0 + clip_high,
        dual_clip or float("inf"),
        kl_coef,
        kl_estimator,
        sequence_ratio,
    )
    per_token = (x is not None and x.shape[1] == length for x in (advantages, weights))
    launch(_policy_loss_kernel, (rows,), *tensors, length, *settings, *per_token, BLOCK=1024, num_warps=8)
