"""The policy-gradient loss of one micro-batch. docs/reference/algorithms.md has the formulas."""

import torch
from torch import Tensor

from fastrl import ops
from fastrl.learner.outputs import Outputs
from fastrl.ops.reduction import reduce_rows
from fastrl.reference.losses import MAX_LOG_RATIO, kl_divergence
from fastrl.types import Surrogate

# A smaller gap to the sampler is rounding. It depends on what was decoded together, and so on timing.
ROUNDING = 1e-3
IMPORTANCE_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def policy_gradient_loss(
    out: Outputs,
    advantages: Tensor,
    old_logp: Tensor | None = None,
    reference_logp: Tensor | None = None,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    ratio: str = "token",
    surrogate: Surrogate | None = None,
    old_logprobs: str = "learner",
    importance_mode: str = "token_truncate",
    importance_floor: float = 0.0,
    importance_cap: float = 2.0,
    kl_coef: float = 0.0,
    entropy_coef: float = 0.0,
    reduction: str = "token_mean",
    max_tokens: int | None = None,
    total_actions: int | None = None,
    total_episodes: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns PPO's clipped objective, or `surrogate`, weighted for the learner's gap to the sampler.

    `advantages` is [b] or [b, l]. `old_logp` holds the learner's log-probs from before this batch's first
    update; during that update it can be left out. The keywords mean what the settings of `fastrl train` do.
    The totals are what the loss and the metrics are divided by: by default, those of the whole call.
    """
    if old_logprobs not in ("learner", "sampler"):
        raise ValueError(f"old_logprobs must be 'learner' or 'sampler', not {old_logprobs!r}")
    if surrogate and ratio != "token":
        raise ValueError(f"a surrogate is given each token's log-probs, so ratio cannot be {ratio!r}")
    actions = max(1, out.total_actions if total_actions is None else total_actions)
    normalizer = actions
    if reduction != "token_mean":
        normalizer = out.total_episodes if total_episodes is None else total_episodes
    if reduction == "constant":
        if max_tokens is None:
            raise ValueError("reduction='constant' needs max_tokens, the most that a completion may have")
        normalizer *= max_tokens
    if kl_coef and reference_logp is None:
        reference_logp = out.reference_logp
    clip_high = clip if clip_high is None else clip_high

    # The entropy is read first, as the pass that computes it gives the log-probs too.
    entropy = (out.entropy * out.mask).sum() / actions if entropy_coef else None
    logp, mask = out.logp, out.mask
    old_logp = logp.detach() if old_logp is None else old_logp
    gap = torch.where(mask, old_logp - out.sampler_logp, 0.0)
    metrics = {"sampler_gap": gap.abs().sum() / actions, "sampler_kl": (gap.expm1() - gap).sum() / actions}
    gap = torch.where(gap.abs() < ROUNDING, 0.0, gap)
    if old_logprobs == "sampler":  # the ratio then holds the whole correction
        old_logp, weights = old_logp - gap, torch.ones_like(gap)
    else:
        weights = importance_weights(gap, importance_mode, importance_floor, importance_cap)
        if importance_mode.endswith("mask"):
            metrics["importance_masked"] = (mask & (weights == 0)).sum() / actions

    if surrogate is None:
        loss, clipped, _, _, kl = ops.ppo_loss(
            logp,
            old_logp,
            advantages,
            mask,
            clip=clip,
            clip_high=clip_high,
            ref_logp=reference_logp,
            kl_coef=kl_coef,
            weights=weights,
            ratio=ratio,
            reduction=reduction,
            normalizer=normalizer,
        )
    else:
        losses, clips = surrogate(logp, old_logp, advantages.reshape(len(logp), -1), clip, clip_high)
        if losses.shape != logp.shape:
            raise ValueError(
                f"the surrogate gave losses of {[*losses.shape]} for log-probs of {[*logp.shape]}"
            )
        kls = torch.zeros_like(logp) if reference_logp is None else kl_divergence(logp - reference_logp, 3)
        counts = torch.where(mask[..., None], torch.stack([mask, clips, kls.detach()], 2), 0.0).sum(1)
        rows = torch.where(mask, weights * losses + kl_coef * kls, 0.0).sum(1)
        loss, clipped, kl = reduce_rows(rows, counts, reduction, normalizer, None)

    share = mask.sum() / actions
    metrics["clip_fraction"] = clipped * share
    if reference_logp is not None:
        metrics["kl"] = kl * share
    if entropy is not None:
        loss, metrics["policy_entropy"] = loss - entropy_coef * entropy, entropy.detach()
    return loss, metrics


def importance_weights(gap: Tensor, mode: str, floor: float, cap: float) -> Tensor:
    """Turns [b, l] log-probs of the learner, less the sampler's, into weights of [b, l] or [b, 1]."""
    if mode not in IMPORTANCE_MODES:
        raise ValueError(f"importance_mode must be one of {', '.join(IMPORTANCE_MODES)}; not {mode!r}")
    if mode.startswith("sequence"):
        gap = gap.sum(1, keepdim=True).clamp(min=-MAX_LOG_RATIO)
    weights = gap.exp()
    bounded = weights.clamp(floor, cap)
    return torch.where(bounded == weights, weights, 0.0) if mode.endswith("mask") else bounded
