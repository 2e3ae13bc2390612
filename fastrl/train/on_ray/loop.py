"""The RL loop, with its batches ordered from the workers some steps before they are needed.

Which weights sample a batch is settled when it is ordered, and not by who is faster. So a run does not depend
on timing, and a checkpoint needs only the open orders and their weights to sample them the same way again.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from fastrl.engine import SamplingParams
from fastrl.rollout import evaluation
from fastrl.rollout.collector import Rollout
from fastrl.train.base_loop import Activity
from fastrl.train.loop import Loop, Samples
from fastrl.train.on_ray import weights
from fastrl.train.on_ray.cluster import import_ray
from fastrl.train.on_ray.pool import Pending, Pool
from fastrl.train.on_ray.worker import Request
from fastrl.train.updater import Metrics
from fastrl.types import Problem, Trajectory


class Order(NamedTuple):
    version: int  # of the weights that sample it
    step: int  # as reward functions see it


class RayLoop(Loop):
    def __init__(self, local: Loop, pool: Pool, resources: contextlib.ExitStack) -> None:
        """The engine of `local` evaluates, always on the present weights, and counts their versions."""
        self._ray, self._pool, self._resources, self._examiner = (
            import_ray(),
            pool,
            resources,
            local.collector,
        )
        remote: Any = SimpleNamespace(
            engine=local.collector.engine, make_env=local.collector.make_env, collect=self._collect
        )
        super().__init__(remote, local.learner, local.problems, local.sampling, local.held_out)
        self._orders: dict[int, Order] = {}  # by the number of their first problem
        self._pending: dict[int, Pending] = {}  # those that have been sent
        self._weights: dict[int, Any] = {}  # by version, in the object store

    def describe(self) -> list[str]:
        workers, steps = self.config.rollout_workers, self.config.max_staleness
        return [*super().describe(), f"rollout workers on Ray: {workers}; staleness at most {steps}"]

    def _collect(self, problems: Sequence[Problem], params: SamplingParams, step: int, steps: int) -> Rollout:
        """A step uses at least one batch, so each is used within `max_staleness` steps of its order."""
        assert params.seed is not None
        first, size = (params.seed >> 64) - 1, len(problems)  # as `sample` has put it in the seed
        version = self.collector.engine.version
        if version not in self._weights:
            self._store(version, weights.to_send(self.learner.model, self.collector.engine.dtype))
        for ahead in range(self.config.max_staleness + 1):
            start = first + ahead * size
            order = self._orders.setdefault(start, Order(version, step + ahead))
            # One past the last step is not sent, but stands, in case the run is resumed with more steps.
            if start not in self._pending and step + ahead < steps:
                batch = [self.problem(start + i) for i in range(size)]
                seeded = replace(params, seed=params.seed + (ahead * size << 64))
                request = Request(batch, seeded, order.step, order.version, self._weights[order.version])
                self._pending[start] = self._pool.send(request)
        return self._pool.receive(self._pending.pop(first))

    def _store(self, version: int, tensors: Mapping[str, Tensor]) -> None:
        self._weights[version] = self._ray.put(weights.as_arrays(tensors))

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        now = self.collector.engine.version
        oldest = min((turn.policy_version for t in samples.batch for turn in t.turns), default=now)
        metrics, trajectories = super().learn(samples)
        self._orders = {start: order for start, order in self._orders.items() if start >= self.problems_used}
        self._weights = {order.version: self._weights[order.version] for order in self._orders.values()}
        return metrics | {"staleness": now - oldest}, trajectories

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        params = evaluation.sampling(self.sampling, self.config.eval_samples, self.config.eval_temperature)
        return evaluation.episodes(self._examiner, self.held_out, params, activity)

    def state(self) -> dict[str, Any]:
        return super().state() | {"orders": [[start, *order] for start, order in self._orders.items()]}

    def tensors(self) -> dict[str, Tensor]:
        """The earlier weights that open orders need."""
        return super().tensors() | {
            f"version {version}/{name}": tensor
            for version, stored in self._weights.items()
            if version != self.collector.engine.version
            for name, tensor in weights.as_tensors(self._ray.get(stored)).items()
        }

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().restore(state, tensors)
        self._orders = {start: Order(*order) for start, *order in state.get("orders", ())}
        for version in {order.version for order in self._orders.values()} - {self.collector.engine.version}:
            prefix = f"version {version}/"
            self._store(
                version, {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}
            )

    def close(self) -> None:
        self._resources.close()
        super().close()
