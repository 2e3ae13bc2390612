"""Batches that are ordered from the workers some steps before they are needed.

Which weights sample a batch is settled when it is ordered, and not by who is faster. So a run does not depend
on timing, and a checkpoint needs only the open orders and their weights to sample them the same way again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastrl.engine import SamplingParams
from fastrl.parallel.on_ray import weights
from fastrl.parallel.on_ray.cluster import import_ray
from fastrl.parallel.on_ray.pool import Pool
from fastrl.rollout.collector import Rollout
from fastrl.types import Problem

BatchAt = Callable[[int], tuple[list[Problem], SamplingParams]]  # by the number of its first problem


class Order(NamedTuple):
    version: int  # of the weights that sample it
    step: int  # as reward functions see it


class Workers:
    """Stands in for a loop's collector, and is one of the loop's parts. `learner` is a `Learner`."""

    def __init__(self, pool: Pool, learner: Any, batch_at: BatchAt, max_staleness: int) -> None:
        self._ray, self._pool, self._learner, self._engine = import_ray(), pool, learner, learner.engine
        self._batch_at, self._max_staleness = batch_at, max_staleness
        self._orders: dict[int, Order] = {}  # by the number of their first problem
        self._pending: dict[int, list[Any]] = {}  # those that have been sent
        self._weights: dict[int, Any] = {}  # by version, in the object store
        self._version = 0  # the learner's, when it last asked for a batch

    def describe(self) -> list[str]:
        return [f"rollout workers on Ray: {len(self._pool)}; staleness at most {self._max_staleness}"]

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        """A step uses at least one batch, so each is used within `max_staleness` steps of its order."""
        assert params.seed is not None
        first = (params.seed >> 64) - 1  # the run has put it in the seed
        self._version = version = self._engine.version
        if version not in self._weights:
            self._store(version, weights.to_send(self._learner))
        for ahead in range(self._max_staleness + 1):
            start = first + ahead * len(problems)
            order = self._orders.setdefault(start, Order(version, step + ahead))
            # One past the last step is not sent, but stands, in case the run is resumed with more steps.
            if start not in self._pending and step + ahead < max_steps:
                sampler = order.version, self._weights[order.version]
                self._pending[start] = self._pool.send(
                    *self._batch_at(start), order.step, max_steps, *sampler
                )
        return self._pool.receive(self._pending.pop(first))

    def advance(self, batch: Any) -> None:
        versions = (turn.policy_version for episode in batch.episodes for turn in episode.turns)
        batch.metrics["staleness"] = self._version - min(versions, default=self._version)
        self._orders = {start: order for start, order in self._orders.items() if start >= batch.problems_used}
        self._weights = {order.version: self._weights[order.version] for order in self._orders.values()}

    def state(self) -> dict[str, Any]:
        """Holds the open orders, and the earlier weights that they need."""
        return {"orders": [[start, *order] for start, order in self._orders.items()]} | {
            f"version {version}/{name}": tensor
            for version, stored in self._weights.items()
            if version != self._engine.version
            for name, tensor in weights.as_tensors(self._ray.get(stored)).items()
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._orders = {start: Order(*order) for start, *order in state.get("orders", ())}
        for version in {order.version for order in self._orders.values()} - {state["policy_version"]}:
            prefix = f"version {version}/"
            self._store(
                version, {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
            )

    def _store(self, version: int, tensors: Mapping[str, Tensor]) -> None:
        self._weights[version] = self._ray.put(weights.as_arrays(tensors))
