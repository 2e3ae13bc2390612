"""Updates the policy from a batch of trajectories."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastrl import ops
from fastrl.algorithms import ALGORITHMS
from fastrl.algorithms.base import Experience
from fastrl.models.loading import Model
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.ops._reduction import denominator
from fastrl.train.memory import place_gradients
from fastrl.types import PackedBatch, Trajectory

if TYPE_CHECKING:  # bench/gpu.py trains where there is no pydantic
    from fastrl.train.config import TrainConfig


class RejectedUpdate(FloatingPointError):
    """The gradient was not finite, so it never reached the weights."""


class Learner:
    def __init__(self, model: Model, config: "TrainConfig", autocast: bool = False) -> None:
        self.model, self.config, self.algorithm = model, config, ALGORITHMS[config.algorithm]
        self.device: torch.device = model.device
        self.autocast = autocast
        self.reference = copy.deepcopy(model).requires_grad_(False) if config.kl_coef else None
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters, config.learning_rate, (0.9, 0.95), weight_decay=config.weight_decay, fused=True
        )

    def update(
        self, trajectories: Sequence[Trajectory], spare: Callable[[], Sequence[Tensor]] = list
    ) -> dict[str, float | None]:
        """`spare` lends memory for the gradients. It is called only if there is something to learn."""
        config, algorithm = self.config, self.algorithm
        lengths = torch.tensor([0 if t.reward is None else len(t.logprobs) for t in trajectories])
        sampled = pad_sequence([torch.tensor(t.logprobs) for t in trajectories], batch_first=True)
        mask = torch.arange(sampled.shape[1]) < lengths[:, None]
        reference = penalties = None
        if self.reference is not None:
            reference = self._frozen_logprobs(self.reference, trajectories, sampled)
            if algorithm.kl_in_reward:
                # Not the sampler's log-probs: whitening would blow their rounding up into a full update.
                current = self._frozen_logprobs(self.model, trajectories, sampled)
                penalties = config.kl_coef * (current - reference) * mask
        experience = Experience(
            torch.tensor(
                [math.nan if t.reward is None else t.reward for t in trajectories], dtype=torch.float64
            ),
            torch.tensor([t.group for t in trajectories]),
            mask,
            penalties,
            config.max_tokens,
        )
        advantages = algorithm.advantages(experience).float().reshape(len(mask), -1) * mask

        # The denominator counts the whole batch, so dropping and splitting leave the gradient as it is.
        normalizer = denominator(lengths, algorithm.reduction, config.max_tokens).item()
        matters = mask.any(1) if reference is not None and penalties is None else advantages.any(1)
        kept = matters.nonzero().flatten()
        batches = self._pack([trajectories[i] for i in kept.tolist()])
        columns = {"advantages": advantages[kept], "sampled": sampled[kept]}
        if reference is not None:
            columns["reference"] = reference[kept]

        metrics: dict[str, float | None] = {"loss": 0.0, "grad_norm": 0.0}
        metrics |= dict.fromkeys(["clip_fraction", "sampler_gap", "sampler_kl", "kl"])  # None until measured
        old_logprobs: dict[int, Tensor] = {}
        for epoch in range(config.epochs if batches else 0):
            try:
                place_gradients(self.parameters, spare())
                metrics |= self._backward(batches, columns, old_logprobs, normalizer)
                metrics["grad_norm"] = self._step()
            except RejectedUpdate as error:
                if epoch:  # the earlier epochs have moved the weights, so they belong to no step
                    raise FloatingPointError(f"in epoch {epoch + 1}, {error}") from None
                raise
            finally:
                self.optimizer.zero_grad()
        return metrics | {"trained_tokens": sum(len(batch.tokens) for batch in batches)}

    def _pack(self, trajectories: Sequence[Trajectory]) -> list[PackedBatch]:
        budget = self.config.micro_batch_tokens or (1024 if self.device.type == "cpu" else 8192)
        return list(pack(trajectories, budget, self.device))

    def _logprobs(self, model: Model, batch: PackedBatch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return packed_logprobs(model, batch, self.config.temperature, into_grad=True)[0]

    @torch.no_grad()
    def _frozen_logprobs(self, model: Model, trajectories: Sequence[Trajectory], like: Tensor) -> Tensor:
        result = torch.zeros_like(like)
        for batch in self._pack(trajectories):
            result[batch.members, : batch.layout.shape[1]] = self._logprobs(model, batch).cpu()
        return result

    def _backward(
        self,
        batches: list[PackedBatch],
        columns: dict[str, Tensor],
        old_logprobs: dict[int, Tensor],
        normalizer: float,
    ) -> dict[str, float]:
        config, algorithm = self.config, self.algorithm
        totals: dict[str, Any] = defaultdict(float)
        tokens = sum(int((batch.layout >= 0).sum()) for batch in batches)
        for index, batch in enumerate(batches):
            mask = batch.layout >= 0
            part = {name: x[batch.members, : mask.shape[1]].to(self.device) for name, x in columns.items()}
            logp = self._logprobs(self.model, batch)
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
                kl_coef=0.0 if algorithm.kl_in_reward else config.kl_coef,
                weights=gap.exp().clamp(max=config.importance_cap),
                ratio=algorithm.ratio,
                reduction=algorithm.reduction,
                normalizer=normalizer,
            )
            result.loss.backward()
            share = mask.sum() / tokens
            totals["loss"] += result.loss.detach()
            totals["clip_fraction"] += result.clip_fraction * share
            totals["sampler_gap"] += gap.abs().sum() / tokens
            totals["sampler_kl"] += (gap.expm1() - gap).sum() / tokens
            if "reference" in part:
                totals["kl"] += result.ref_kl * share
        return {name: float(total) for name, total in totals.items()}

    def _step(self) -> float:
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if not norm.isfinite():
            raise RejectedUpdate(
                f"the gradient's norm is {norm.item()}, so this update was not applied: "
                "check the size of the rewards and the learning rate"
            )
        # The fused step divides by this as it goes, which clips without another pass over the gradients.
        self.optimizer.grad_scale = (norm / self.config.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.optimizer.step()
        return norm.item()
