"""The parts that a loop is given: a source of batches, a loss, and an evaluator."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastrl.learner import Learner
from fastrl.types import Trajectory

Metrics = dict[str, Any]
State = dict[str, Any]  # each value is a tensor, or can be written as JSON
Evaluation = dict[str, Any]  # JSON: the figures to report are under "result", and the rest is for `compare`
Activity = Callable[[str, int, int], None]  # is told what is going on, how much is done, and of how much


@dataclass
class Batch:
    """What one step learns from. Every rank holds all of it."""

    episodes: list[Trajectory]
    together: list[int] | None = None  # the sizes of the sets of episodes that the loss compares
    arguments: dict[str, Any] = field(default_factory=dict)  # for the loss, by name
    logged: list[Trajectory] = field(default_factory=list)  # for episodes.jsonl
    metrics: Metrics = field(default_factory=dict)
    problems_used: int = 0  # by the run, up to and including this batch


class Part:
    def describe(self) -> list[str]:
        """Returns the lines to show before the run begins."""
        return []

    def advance(self, batch: Batch) -> None:
        """Is called once `batch` has been learnt from, and may add to its metrics."""

    def state(self) -> State:
        """Returns what a checkpoint must hold for this part."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Is called once the weights are back. A ValueError says why the run cannot go on."""


class Source(Part, ABC):
    @abstractmethod
    def sample(self, step: int) -> Batch:
        """Returns the batch that follows `step` finished steps.

        It changes no state, so a step that fails is sampled the same way again.
        """


class Loss(Part, ABC):
    @abstractmethod
    def update(self, batch: Batch, learning_rate: float) -> Metrics:
        """Takes this step's optimiser steps."""


@dataclass
class Minimize(Loss):
    """Takes one optimiser step on a function of a micro-batch, such as the supervised loss."""

    learner: Learner
    function: Callable[..., Any]

    def update(self, batch: Batch, learning_rate: float) -> Metrics:
        loss = functools.partial(self.function, **batch.arguments)
        metrics = self.learner.forward_backward(batch.episodes, loss, together=batch.together)
        return metrics | self.learner.step(learning_rate)

    def measure(self, batch: Batch) -> Metrics:
        """Returns the same figures, with no gradient."""
        loss = functools.partial(self.function, **batch.arguments)
        return self.learner.evaluate(batch.episodes, loss, together=batch.together)


class Evaluator(Part):
    """Scores the present weights on held-out data. The base class measures nothing."""

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        """Measures the weights after `step` steps on the held-out data."""
        return {"result": {}}

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        """Returns the `outcome`, and whatever else the summary should hold."""
        return outcome("score", None, None)


def outcome(metric: str, before: float | None, after: float | None) -> dict[str, Any]:
    """Names the one figure by which a run is judged, from 0 to 1. Higher is better."""
    if after is None:
        return {"eval_metric": None, "eval_before": None, "eval_after": None}
    return {"eval_metric": metric, "eval_before": before, "eval_after": after}
