"""The step of every kind of training: a source gives a batch, and a loss turns it into new weights."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fastrl.learner import Learner
from fastrl.run.stopping import SIGNALS
from fastrl.train.parts import Activity, Batch, Evaluation, Evaluator, Loss, Part, Source, State


@dataclass
class Loop:
    learner: Learner
    source: Source
    loss: Loss
    evaluator: Evaluator
    steps: int
    schedule: Callable[[int], float]  # the learning rate that follows so many finished steps
    extras: Sequence[Part] = ()  # whatever else has a state, such as rollout workers
    # The weights are evaluated and saved inside this, which is given the number of finished steps.
    finishing: Callable[[int], AbstractContextManager[Any]] = contextlib.nullcontext
    steps_done: int = 0

    def step(self) -> Batch:
        return self.learn(self.sample())

    def sample(self) -> Batch:
        start = time.perf_counter()
        batch = self.source.sample(self.steps_done)
        batch.metrics["step_seconds"] = time.perf_counter() - start
        return batch

    def learn(self, batch: Batch) -> Batch:
        """Returns the batch, with the metrics of the whole step."""
        start, rate = time.perf_counter(), self.schedule(self.steps_done)
        updates = self.learner.updates
        with SIGNALS.released(until=lambda: self.learner.updates != updates):
            update = self.loss.update(batch, rate) | {"learning_rate": rate}
        self.steps_done += 1
        batch.metrics = {"step": self.steps_done, "reward": None} | batch.metrics | update
        for part in self.parts:
            part.advance(batch)
        batch.metrics["step_seconds"] += time.perf_counter() - start
        return batch

    def validate(self, batch: Batch) -> None:
        """Only a stage of a sequence can end early."""

    def evaluate(self, activity: Activity) -> Evaluation:
        with self.finished_weights(), self.learner.keeping_nothing():
            return self.evaluator.evaluate(self.steps_done, activity)

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        return self.evaluator.compare(before, after)

    def finished_weights(self) -> AbstractContextManager[Any]:
        return self.finishing(self.steps_done)

    @property
    def parts(self) -> list[Part]:
        return [self.source, self.loss, self.evaluator, *self.extras]

    def describe(self) -> list[str]:
        return [line for part in self.parts for line in part.describe()]

    def state(self) -> State:
        return {name: value for part in self.parts for name, value in part.state().items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for part in self.parts:
            part.restore(state)


def schedule(peak: float, steps: int, warmup: int = 0, kind: str = "constant") -> Callable[[int], float]:
    """The rate climbs to `peak` over `warmup` steps, and then stays or falls. It never reaches 0."""

    def learning_rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / (warmup + 1)
        done = (step - warmup) / max(1, steps - warmup)
        return (
            peak * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[kind]
        )

    return learning_rate
