"""The update on several ranks. Each has the whole batch, and runs the model on a share of it.

So advantages, normalisers and the KL controller are those of one process, and gradients are simply added.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrl.models.loading import Model
from fastrl.models.packing import pack
from fastrl.train.config import TrainConfig
from fastrl.train.distributed import sharding
from fastrl.train.distributed.ranks import Ranks
from fastrl.train.learner import Learner
from fastrl.train.updater import Metrics, Spare
from fastrl.types import PackedBatch, Trajectory, Turn


class ParallelLearner(Learner):
    """Every rank holds all the weights and the optimiser's state."""

    def __init__(self, model: Model, config: TrainConfig, autocast: bool, ranks: Ranks) -> None:
        super().__init__(model, config, autocast)
        self.ranks, self.replicated = ranks, self.parameters

    def update(self, trajectories: Sequence[Trajectory], spare: Spare = list) -> Metrics:
        metrics = super().update(trajectories, spare)
        return metrics | {"trained_tokens": sum(self.ranks.gather(metrics["trained_tokens"]))}

    def pack(self, trajectories: Sequence[Trajectory]) -> list[PackedBatch]:
        """This rank's share, in as many batches as the busiest rank has."""
        own = _shares(trajectories, self.ranks.size)[self.ranks.rank]
        batches = super().pack([trajectories[i] for i in own])
        batches = [replace(batch, members=[own[i] for i in batch.members]) for batch in batches]
        return batches + [_idle_batch(self.device)] * (max(self.ranks.gather(len(batches))) - len(batches))

    def measure(self, *args: Any, **options: Any) -> list[Tensor]:
        results = super().measure(*args, **options)  # 0 for the episodes of other ranks
        self.ranks.add_up(results)
        return results

    def _backward(self, *args: Any) -> dict[str, float]:
        parts = self.ranks.gather(super()._backward(*args))
        return {name: sum(part[name] for part in parts) for name in parts[0]}

    def _gradient_norm(self) -> Tensor:
        # A parameter may be used on some ranks only, as an expert of a mixture is.
        used = zip(*self.ranks.gather([p.grad is not None for p in self.replicated]), strict=True)
        whole = [p for p, by_rank in zip(self.replicated, used, strict=True) if any(by_rank)]
        for parameter in whole:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.ranks.add_up([p.grad for p in whole])
        shards = [p.grad.to_local() for p in self.parameters if sharding.is_sharded(p.grad)]
        own = [torch.nn.utils.get_total_norm(grads).item() for grads in ([p.grad for p in whole], shards)]
        norms = self.ranks.gather(own)  # all use the same figure, so their weights cannot drift apart
        return torch.tensor(math.hypot(norms[0][0], *(shard for _, shard in norms)), device=self.device)


class ShardedLearner(ParallelLearner):
    """Every rank holds a slice of each weight, gradient and moment. `model` may still be on the CPU."""

    def __init__(self, model: Model, config: TrainConfig, autocast: bool, ranks: Ranks) -> None:
        super().__init__(model, config, autocast, ranks)
        self.device = ranks.device
        models = [model] if self.reference is None else dict.fromkeys([model, self.reference])
        self._roots = {one: sharding.shard(one, ranks.device, ranks.size, autocast) for one in models}
        self.replicated = [] if self.head is None else list(self.head.to(self.device).parameters())
        self.optimizer.param_groups[0]["params"] = own = [p for p in model.parameters() if p.requires_grad]
        self.parameters = own + self.replicated

    def forward(self, batch: PackedBatch, reference: bool = False, values: bool = False) -> list[Tensor]:
        run = super().forward
        with self.ranks.in_lockstep():
            return list(
                self._roots[self.reference if reference else self.model](run, batch, reference, values)
            )

    def backward(self, loss: Tensor) -> None:
        with self.ranks.in_lockstep():
            loss.backward()


def _shares(trajectories: Sequence[Trajectory], size: int) -> list[list[int]]:
    """Whole groups, whose prompt is computed once. The largest go first, each to the least busy rank."""
    tokens = Counter[int]()
    for trajectory in trajectories:
        prompt = trajectory.turns[0].start if trajectory.turns and trajectory.group in tokens else 0
        tokens[trajectory.group] += len(trajectory.token_ids) - prompt
    loads, homes = [0] * size, {}
    for group, count in tokens.most_common():
        homes[group] = loads.index(min(loads))
        loads[homes[group]] += count
    shares: list[list[int]] = [[] for _ in range(size)]
    for index, trajectory in enumerate(trajectories):
        shares[homes[trajectory.group]].append(index)
    return shares


def _idle_batch(device: torch.device) -> PackedBatch:
    """One token of no episode. It goes through every layer, and adds exactly 0 to each gradient."""
    (batch,) = pack([Trajectory([0, 0], [Turn(1, 2, None)], [0.0], 0)], 1, device)
    return replace(batch, layout=batch.layout[:0], members=[])
