"""verl's functions on fastrl's kernels. `patch()` puts them in the place of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import ops
from fastrl.integrations._entropy import entropy
from fastrl.integrations._peers import Namespace, Patch, device_for_logits, examples, installed

__all__ = [
    "compute_gae_advantage_return",
    "compute_grpo_outcome_advantage",
    "compute_policy_loss_vanilla",
    "entropy_from_logits",
    "logprobs_from_logits",
    "patch",
    "unpatch",
]

_REDUCTIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "sequence_sum",
}
_patch = Patch("verl")


def patch() -> None:
    """Makes verl use this module's functions, in this process. Call it before building the workers."""
    installed("verl")
    from verl.trainer.ppo import core_algos
    from verl.utils import torch_functional

    _patch.apply(torch_functional, {logprobs_from_logits: _labelled_logits, entropy_from_logits: _logits})
    _patch.apply(
        core_algos,
        {
            compute_gae_advantage_return: _gae_calls,
            compute_grpo_outcome_advantage: _grpo_calls,
            compute_policy_loss_vanilla: _loss_calls,
        },
        core_algos.ADV_ESTIMATOR_REGISTRY,
        core_algos.POLICY_LOSS_REGISTRY,
    )


def unpatch() -> None:
    """Gives verl its own functions back."""
    _patch.undo()


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """log softmax(logits[..., V]) at labels[...]. The logits are never overwritten."""
    return ops.logprobs(logits, labels)


def entropy_from_logits(logits: Tensor) -> Tensor:
    """The entropy of each row of logits[..., V], in nats."""
    return entropy(logits)


@torch.no_grad()
def compute_gae_advantage_return(
    token_level_rewards: Tensor,
    values: Tensor,
    response_mask: Tensor,
    gamma: float | Tensor,
    lam: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """(whitened advantages, returns) over [B, T]. A masked step holds the next unmasked one's advantage."""
    advantages, _ = ops.gae(token_level_rewards, values, response_mask, gamma=float(gamma), lam=float(lam))
    count = int(torch.count_nonzero(response_mask))
    if count < 2:
        raise ValueError(f"whitening needs at least 2 unmasked tokens, and response_mask has {count}")
    mean = advantages.sum() / count
    variance = (advantages - mean).mul_(response_mask).square_().sum() / (count - 1)
    # A sum that every unmasked step cuts short carries that step's advantage back over the gap before it.
    advantages = ops.discounted_returns(advantages, dones=response_mask)
    return (advantages - mean).mul_(torch.rsqrt(variance + 1e-8)), advantages + values


@torch.no_grad()
def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool = True,
    config: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's summed reward against those with the same `index`, on its unmasked tokens; twice."""
    labels = index.tolist() if hasattr(index, "tolist") else list(index)
    if len(labels) != len(token_level_rewards):
        raise ValueError(f"index has {len(labels)} entries for {len(token_level_rewards)} rows of rewards")
    numbers: dict[Any, int] = {}
    group = torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels], dtype=torch.long)

    def group_sum(values: Tensor) -> Tensor:
        return values.new_zeros(len(numbers)).index_add_(0, group, values)[group]

    totals = token_level_rewards.sum(-1)
    scores = totals.cpu().double()  # or dividing by a tiny deviation would blow up the mean's rounding
    size = group_sum(torch.ones_like(scores))
    # verl gives a group of one mean 0 and deviation 1.
    scores = scores - torch.where(size > 1, group_sum(scores) / size, 0.0)
    if norm_adv_by_std_in_grpo:
        scores /= torch.where(size > 1, (group_sum(scores.square()) / (size - 1)).sqrt(), 1.0) + epsilon
    advantages = scores.to(totals)[:, None] * response_mask
    return advantages, advantages


def compute_policy_loss_vanilla(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """The dual-clipped PPO loss over [B, T], and its metrics. `config` is verl's ActorConfig."""
    if config is None:
        raise ValueError("config must be verl's ActorConfig, which holds the clip ratios; not None")
    reduction, normalizer, factor = _aggregation(
        loss_agg_mode, response_mask.shape[-1], **config.global_batch_info
    )
    low, high = (
        config.clip_ratio if x is None else x for x in (config.clip_ratio_low, config.clip_ratio_high)
    )
    log_ratio = (log_prob - old_log_prob).clamp(-20, 20)  # here, because verl's KL metric is clamped too
    result = ops.ppo_loss(
        log_ratio,
        torch.zeros_like(log_ratio),
        advantages,
        response_mask,
        clip=low,
        clip_high=high,
        dual_clip=min(config.get("clip_ratio_c", 3.0), 1e30),
        weights=rollout_is_weights,
        reduction=reduction,
        normalizer=normalizer,
    )
    names = ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower")
    metrics = torch.stack([result.clip_fraction, result.approx_kl, result.dual_clip_fraction]).tolist()
    return result.loss * factor, dict(zip(names, metrics, strict=True))


def _aggregation(
    mode: str,
    width: int,
    dp_size: int = 1,
    batch_num_tokens: float | None = None,
    global_batch_size: float | None = None,
    loss_scale_factor: float | None = None,
) -> tuple[str, float | None, float]:
    """verl's `agg_loss` as a reduction and a normalizer of `ops.ppo_loss`, and a factor on its result."""
    if mode not in _REDUCTIONS:
        raise ValueError(f"loss_agg_mode must be one of {', '.join(_REDUCTIONS)}; not {mode!r}")
    normalizer = {"token-mean": batch_num_tokens, "token-sum": 1}.get(mode, global_batch_size)
    if normalizer is None and dp_size > 1:
        needed = "batch_num_tokens" if mode == "token-mean" else "global_batch_size"
        raise ValueError(f"with dp_size {dp_size}, {mode} needs {needed} in config.global_batch_info")
    horizon = (loss_scale_factor or width) if mode == "seq-mean-token-sum-norm" else 1
    return _REDUCTIONS[mode], normalizer, dp_size / horizon


def _logits() -> Iterator[Namespace]:
    yield {"logits": examples(2, 3, 7, count=1)[0]}


def _labelled_logits() -> Iterator[Namespace]:
    logits, other = (x.to(device_for_logits()) for x in examples(2, 3, 7, count=2))
    yield {"logits": logits, "labels": other.argmax(2)}


def _gae_calls() -> Iterator[Namespace]:
    rewards, values, mask = examples(6, 9, count=3)
    settings = {"response_mask": (mask > -0.5).long(), "gamma": 0.9, "lam": 0.8}
    yield {"token_level_rewards": rewards, "values": values} | settings


def _grpo_calls() -> Iterator[Namespace]:
    rewards, mask = examples(6, 9, count=2)
    inputs = {"token_level_rewards": rewards, "response_mask": (mask > -0.5).long()}
    for normalized in (True, False):
        yield inputs | {"index": np.array([*"aabbbc"], object), "norm_adv_by_std_in_grpo": normalized}


def _loss_calls() -> Iterator[Namespace]:
    from verl.workers.config import ActorConfig

    old, logp, advantages, mask, weights = examples(6, 9, count=5)
    inputs = {"old_log_prob": old, "log_prob": logp, "advantages": advantages, "response_mask": mask > -0.5}
    sharded = {"dp_size": 2, "batch_num_tokens": 99, "global_batch_size": 12}
    for info, given in [({}, None), (sharded, weights.abs())]:
        settings = {"clip_ratio_high": 0.3, "global_batch_info": info}
        config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **settings)
        for mode in _REDUCTIONS:
            yield inputs | {"loss_agg_mode": mode, "config": config, "rollout_is_weights": given}
