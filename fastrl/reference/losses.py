"""The clipped policy and value losses, summed over the unmasked tokens of each row.

Each returns (loss[B], counts[B, n]); column 0 of `counts` is the number of tokens.
"""

import torch
from torch import Tensor

from fastrl.reference.precision import widen

MAX_LOG_RATIO = 20.0


def policy_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    ref_logp: Tensor | None,
    weights: Tensor | None,
    clip_low: float,
    clip_high: float,
    dual_clip: float,
    kl_coef: float,
    kl_estimator: int,
    sequence_ratio: bool,
) -> tuple[Tensor, Tensor]:
    """Counts are: tokens, clipped, dual-clipped, old_logp - logp, reference KL. `dual_clip` 0 is off."""
    acts = _acts(logp, mask)
    tokens = acts.sum(1)
    logp = torch.where(acts, widen(logp), 0.0)
    advantages = _constant(advantages, acts, logp)
    drift = logp - _constant(old_logp, acts, logp)

    log_ratio = drift
    if sequence_ratio:
        log_ratio = (drift.sum(1) / tokens.clamp(min=1))[:, None].detach() + (logp - logp.detach())
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    clipped = bounded > plain
    loss = torch.where(clipped, bounded, plain)
    dual_clipped = torch.zeros_like(clipped)
    if dual_clip:
        dual_clipped = (advantages < 0) & (ratio > dual_clip)
        loss = torch.where(dual_clipped, -advantages * dual_clip, loss)
    if weights is not None:
        loss = loss * _constant(weights, acts, logp)

    kl = torch.zeros_like(logp)
    if ref_logp is not None:
        kl = kl_divergence(logp - _constant(ref_logp, acts, logp), kl_estimator)
        if kl_coef:
            loss = loss + kl_coef * kl
    counts = [tokens.to(logp.dtype), clipped.sum(1), dual_clipped.sum(1), -drift.sum(1), kl.sum(1)]
    return loss.sum(1), torch.stack(counts, 1).detach()


def kl_divergence(gap: Tensor, estimator: int) -> Tensor:
    """Estimator k1, k2 or k3 of KL(policy, reference) from gap = logp - ref_logp."""
    if estimator == 1:
        return gap
    if estimator == 2:
        return gap.square() / 2
    gap = gap.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return torch.expm1(-gap) + gap


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor | None, clip: float
) -> tuple[Tensor, Tensor]:
    """Counts are: tokens, clipped."""
    acts = _acts(values, mask)
    values = torch.where(acts, widen(values), 0.0)
    old_values, returns = _constant(old_values, acts, values), _constant(returns, acts, values)
    plain = (values - returns).square()
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    clipped = bounded > plain
    loss = torch.where(clipped, bounded, plain) / 2
    return loss.sum(1), torch.stack([acts.sum(1), clipped.sum(1)], 1).to(loss.dtype)


def _acts(like: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones_like(like, dtype=torch.bool) if mask is None else mask != 0


def _constant(tensor: Tensor, acts: Tensor, like: Tensor) -> Tensor:
    return torch.where(acts, tensor.detach().to(like.dtype), 0.0)
