"""Updates the policy from a batch of trajectories."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrl import ops
from fastrl.algorithms import ALGORITHMS
from fastrl.algorithms.base import Estimate
from fastrl.algorithms.experience import Experience
from fastrl.models.loading import Model
from fastrl.models.value_head import ValueHead
from fastrl.ops._reduction import denominator
from fastrl.train.updater import Metrics, Spare, Updater
from fastrl.types import PackedBatch, Trajectory, Turn

if TYPE_CHECKING:  # bench/gpu.py trains where there is no pydantic
    from fastrl.train.config import TrainConfig

# A smaller gap to the sampler is rounding. It depends on what was decoded together, and so on timing.
ROUNDING = 1e-3


class Learner(Updater):
    config: "TrainConfig"

    def __init__(self, model: Model, config: "TrainConfig", autocast: bool = False) -> None:
        self.algorithm, self.temperature = ALGORITHMS[config.algorithm], config.temperature
        self.kl_coef = config.kl_coef
        self.advantages = torch.zeros(0, 0)  # of the last batch, for the episode log
        critic: dict[str, Any] = {}
        if self.algorithm.critic:
            width = model.get_output_embeddings().weight.shape[1]
            critic = {"head": ValueHead(width), "head_learning_rate": config.value_learning_rate}
        super().__init__(model, config, autocast, keep_reference=bool(config.kl_coef), **critic)

    def update(self, trajectories: Sequence[Trajectory], spare: Spare = list) -> Metrics:
        config, algorithm = self.config, self.algorithm
        experience, columns, metrics = self._estimate(trajectories)
        mask = experience.mask
        self.advantages = columns["advantages"]

        # The denominators count the whole batch, so dropping and splitting leave the gradient as it is.
        normalizers = {"policy": denominator(mask.sum(1), algorithm.reduction, config.max_tokens).item()}
        if algorithm.critic:
            normalizers["value"] = columns["valued"].sum().item()
        needs_all = algorithm.critic or (self.reference is not None and not algorithm.kl_in_reward)
        kept = (mask if needs_all else self.advantages).any(1).nonzero().flatten()
        batches = self.pack([trajectories[i] for i in kept.tolist()])
        columns = {name: column[kept] for name, column in columns.items()}
        normalizers["tokens"] = int(mask[kept].sum())

        old_logprobs: dict[int, Tensor] = {}
        for _ in range(config.epochs if batches else 0):
            metrics |= self.descend(
                lambda: self._backward(batches, columns, old_logprobs, normalizers), spare
            )
            if self.skipped_in_a_row:  # the next epoch would find the same gradient
                break
        if config.kl_target and (kl := metrics["episode_kl"]) is not None and math.isfinite(kl):
            error_share = min(max(kl / config.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error_share * min(1.0, int(mask.any(1).sum()) / config.kl_horizon)
        return metrics | {"trained_tokens": sum(len(batch.tokens) for batch in batches)}

    def _estimate(self, trajectories: Sequence[Trajectory]) -> tuple[Experience, dict[str, Tensor], Metrics]:
        """Everything about a batch that is fixed before the first gradient, each column as [B, L]."""
        config, algorithm = self.config, self.algorithm
        experience = Experience.of(trajectories, config.max_tokens, config.gamma, config.lam)
        mask, width = experience.mask, experience.mask.shape[1]
        columns = {
            "sampled": torch.tensor([[*t.logprobs, *[0.0] * (width - len(t.logprobs))] for t in trajectories])
        }
        metrics: Metrics = {"loss": 0.0, "grad_norm": 0.0}
        metrics |= dict.fromkeys(["clip_fraction", "sampler_gap", "sampler_kl", "kl"])  # None until measured

        current = columns["sampled"]
        if algorithm.critic:
            current, values = self.measure([_looking_ahead(t) for t in trajectories], width + 1, values=True)
            after = values.gather(1, torch.tensor([[len(t.logprobs)] for t in trajectories])).flatten()
            current, columns["values"] = current[:, :width], values[:, :width] * mask
            experience = replace(experience, values=columns["values"], bootstrap=after)
        elif self.reference is not None and algorithm.kl_in_reward:
            # Not the sampler's log-probs: whitening would blow their rounding up into a full update.
            (current,) = self.measure(trajectories, width)
        if self.reference is not None:
            (columns["reference"],) = self.measure(trajectories, width, reference=True)
            log_ratio = (current - columns["reference"]) * mask
            episode_kl = log_ratio.sum().item() / int(mask.any(1).sum()) if mask.any() else None
            metrics |= {"episode_kl": episode_kl, "kl_coef": self.kl_coef}
            if algorithm.kl_in_reward:
                experience = replace(experience, penalties=self.kl_coef * log_ratio)

        advantages = algorithm.advantages(experience)
        if isinstance(advantages, Estimate):
            advantages, columns["returns"], columns["valued"] = advantages
            metrics |= {"value_loss": None, "explained_variance": _explained_variance(columns)}
        columns["advantages"] = advantages.float().reshape(len(mask), -1) * mask
        return experience, columns, metrics

    def _backward(
        self,
        batches: list[PackedBatch],
        columns: dict[str, Tensor],
        old_logprobs: dict[int, Tensor],
        normalizers: dict[str, float],
    ) -> dict[str, float]:
        config, algorithm = self.config, self.algorithm
        totals: dict[str, Any] = defaultdict(float)
        tokens = normalizers["tokens"]
        for index, batch in enumerate(batches):
            mask = batch.layout >= 0
            part = {name: x[batch.members, : mask.shape[1]].to(self.device) for name, x in columns.items()}
            logp, *values = self.forward(batch, values=algorithm.critic)
            old = old_logprobs.setdefault(index, logp.detach())  # the first epoch's own pass
            gap = torch.where(mask, old - part["sampled"], 0.0)
            result = ops.ppo_loss(
                logp,
                old,
                part["advantages"],
                mask,
                clip=algorithm.clip if config.clip is None else config.clip,
                clip_high=algorithm.clip_high if config.clip_high is None else config.clip_high,
                ref_logp=part.get("reference"),
                kl_coef=0.0 if algorithm.kl_in_reward else self.kl_coef,
                weights=torch.where(gap.abs() < ROUNDING, 1.0, gap.exp().clamp(max=config.importance_cap)),
                ratio=algorithm.ratio,
                reduction=algorithm.reduction,
                normalizer=normalizers["policy"],
            )
            loss = result.loss
            if values:
                targets = (part["values"], part["returns"], part["valued"])
                error = ops.value_loss(
                    values[0], *targets, clip=config.value_clip, normalizer=normalizers["value"]
                )
                loss = loss + config.value_coef * error.loss
                totals["value_loss"] += error.loss.detach()
            self.backward(loss)
            share = mask.sum() / tokens
            totals["loss"] += loss.detach()
            totals["clip_fraction"] += result.clip_fraction * share
            totals["sampler_gap"] += gap.abs().sum() / tokens
            totals["sampler_kl"] += (gap.expm1() - gap).sum() / tokens
            if "reference" in part:
                totals["kl"] += result.ref_kl * share
        return {name: float(total) for name, total in totals.items()}


def _looking_ahead(trajectory: Trajectory) -> Trajectory:
    """If it was cut short after an observation, with one more action, which the critic then values."""
    end, turns = len(trajectory.token_ids), trajectory.turns
    if trajectory.terminated or not turns or turns[-1].end == end:
        return trajectory
    return replace(trajectory, token_ids=[*trajectory.token_ids, 0], turns=[*turns, Turn(end, end + 1, None)])


def _explained_variance(columns: dict[str, Tensor]) -> float | None:
    returns, values = (columns[name][columns["valued"]] for name in ("returns", "values"))
    return 1 - ((returns - values).var() / returns.var()).item() if len(returns.unique()) > 1 else None
