"""The RL loop of each rank. The job drives rank 0's, which has the others do their part."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastrl.models.lora import Merged
from fastrl.train import setup
from fastrl.train.config import TrainConfig
from fastrl.train.distributed import sharding
from fastrl.train.distributed.collecting import ParallelCollector
from fastrl.train.distributed.learners import ParallelLearner, ShardedLearner
from fastrl.train.distributed.ranks import Ranks
from fastrl.train.loop import Loop
from fastrl.train.memory import return_freed_memory
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics
from fastrl.types import Trajectory


class ParallelLoop(Loop):
    learner_type = ParallelLearner

    def __init__(self, config: TrainConfig, task: Task, ranks: Ranks) -> None:
        # A model that needs sharding does not fit on one device first.
        model, collector, autocast = setup.load_policy(config, task, on_cpu=self.sharded)
        learner = self.learner_type(model, config, autocast, ranks)
        sampling = setup.sampling_params(config, config.group_size, config.temperature)
        super().__init__(
            ParallelCollector.of(collector, ranks), learner, task.problems, sampling, task.held_out
        )
        self.ranks = ranks

    def describe(self) -> list[str]:
        size, prompts = self.ranks.size, self.config.prompts_per_step
        line = f"{size} ranks, each with {'a shard' if self.sharded else 'a copy'} of the model"
        if prompts < size:
            line += f"; {size - prompts} will be idle, as prompts_per_step counts those of all ranks"
        return [*super().describe(), line]

    def everywhere(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self.ranks.call(function, *args)

    def _update(self, batch: list[Trajectory]) -> Metrics:
        metrics: Metrics = self.everywhere(type(self)._update_own, batch)[0]
        return metrics

    def _update_own(self, batch: list[Trajectory]) -> Metrics:
        return super()._update(batch)


class ShardedLoop(ParallelLoop):
    learner_type = ShardedLearner
    sharded = True

    def _update_own(self, batch: list[Trajectory]) -> Metrics:
        self.collector.engine.release()
        metrics = self.learner.update(batch)
        return_freed_memory()
        if metrics["trained_tokens"]:
            self._refresh_engine()
        return metrics

    def _refresh_engine(self) -> None:
        """No more than one layer's fused matrix is ever whole outside the engine."""
        engine, model = self.collector.engine, self.learner.model
        with self.ranks.in_lockstep():
            engine._core.reset()
            engine._core.load(Merged(model, sharding.Gathered(model)))
        engine.version += 1

    def save_model(self, folder: Path) -> None:
        self.everywhere(ShardedLoop._save_from_rank_0, Loop.save_model, folder, False)

    def save_adapter(self, folder: Path) -> None:
        self.everywhere(ShardedLoop._save_from_rank_0, Loop.save_adapter, folder, True)

    @torch.no_grad()
    def _save_from_rank_0(self, save: Callable[[Loop, Path], None], folder: Path, trained_only: bool) -> None:
        model, gathered, weights = self.learner.model, sharding.Gathered(self.learner.model), {}
        with self.ranks.in_lockstep():
            for name in [name for name, p in model.named_parameters() if p.requires_grad or not trained_only]:
                whole = gathered[name]
                if self.ranks.rank == 0:
                    weights[name] = whole.cpu()
        if self.ranks.rank == 0:
            with sharding.holding(model, weights):
                save(self, folder)
