"""The RL loop: sample, score, update, hand the new weights to the engine."""

import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from fastrl.engine import SamplingParams
from fastrl.rollout.collector import Collector
from fastrl.train.learner import Learner
from fastrl.train.memory import return_freed_memory
from fastrl.types import Problem, Trajectory


class Samples(NamedTuple):
    batch: list[Trajectory]  # to learn from
    sampled: list[Trajectory]  # all that it took to fill the batch
    reward_metrics: dict[str, float]
    seconds: float


class Loop:
    """Its whole state, besides the learner's, is `steps_done` and `problems_used`."""

    def __init__(
        self, collector: Collector, learner: Learner, problems: Sequence[Problem], sampling: SamplingParams
    ) -> None:
        self.collector, self.learner, self.problems, self.sampling = collector, learner, problems, sampling
        self.config = learner.config
        self.steps_done = self.problems_used = 0
        self._epoch, self._order = -1, list[Problem]()

    def step(self) -> tuple[dict[str, float | None], list[Trajectory]]:
        """Returns the step's metrics, and every episode that it sampled."""
        return self.learn(self.sample())

    def learn(self, samples: Samples) -> tuple[dict[str, float | None], list[Trajectory]]:
        batch, sampled, reward_metrics, rollout_seconds = samples
        engine, start = self.collector.engine, time.perf_counter()

        with engine._training(self.learner.model) as spare:
            update_metrics = self.learner.update(batch, spare)
        return_freed_memory()
        self.steps_done += 1
        self.problems_used += len(_groups(sampled))

        rewards = [reward for trajectory in sampled if (reward := trajectory.reward) is not None]
        logprobs = [logp for trajectory in sampled for logp in trajectory.logprobs]
        metrics: dict[str, float | None] = {
            "step": self.steps_done,
            "reward": fmean(rewards) if rewards else None,
            **update_metrics,
            "entropy": -fmean(logprobs),
            "length": len(logprobs) / len(sampled),
            "truncated": fmean(not trajectory.terminated for trajectory in sampled),
            "flat_groups": fmean(not _varies(group) for group in _groups(sampled)),
            "tokens_per_second": len(logprobs) / rollout_seconds,
            "rollout_seconds": rollout_seconds,
            "step_seconds": rollout_seconds + time.perf_counter() - start,
        }
        return metrics | reward_metrics, sampled

    def sample(self) -> Samples:
        """Changes no state, so a step that fails is sampled the same way when it is tried again."""
        start = time.perf_counter()
        wanted, rounds = self.config.prompts_per_step, self.learner.algorithm.sampling_rounds
        sampled: list[Trajectory] = []
        metrics: dict[str, list[float]] = {}
        for attempt in range(rounds):
            first = self.problems_used + attempt * wanted
            params = replace(self.sampling, seed=self.config.seed + ((first + 1) << 64))
            problems = [self._problem(first + i) for i in range(wanted)]
            rollout = self.collector.collect(problems, params, self.steps_done, self.config.steps)
            sampled += [replace(t, group=t.group + attempt * wanted) for t in rollout.trajectories]
            for name, value in rollout.metrics.items():
                metrics.setdefault(name, []).append(value)
            useful = [group for group in _groups(sampled) if _varies(group)][:wanted]
            if len(useful) == wanted:
                break
        batch = list(itertools.chain(*useful)) if rounds > 1 and useful else sampled
        means = {name: sum(values) / len(values) for name, values in metrics.items()}
        return Samples(batch, sampled, means, time.perf_counter() - start)

    def _problem(self, number: int) -> Problem:
        epoch, index = divmod(number, len(self.problems))
        if epoch != self._epoch:
            shuffler = random.Random(f"{self.config.seed} {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.problems, len(self.problems))
        return self._order[index]


def _groups(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    return [list(group) for _, group in itertools.groupby(trajectories, lambda trajectory: trajectory.group)]


def _varies(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group} - {None}) > 1
