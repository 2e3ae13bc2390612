"""The RL loop: sample, score, update, hand the new weights to the engine."""

import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from fastrl.engine import SamplingParams
from fastrl.rollout.collector import Collector, Rollout
from fastrl.train.learner import Learner
from fastrl.types import Problem, Trajectory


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
        engine, start = self.collector.engine, time.perf_counter()
        batch, (sampled, reward_metrics) = self._sample()
        rollout_seconds = time.perf_counter() - start

        engine.release()
        update_metrics = self.learner.update(batch)
        if update_metrics["trained_tokens"]:
            engine.update_weights(self.learner.model.named_parameters())
        self.steps_done += 1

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
            "step_seconds": time.perf_counter() - start,
        }
        return metrics | reward_metrics, sampled

    def _sample(self) -> tuple[list[Trajectory], Rollout]:
        """The batch to learn from, and all that was sampled to fill it."""
        wanted, rounds = self.config.prompts_per_step, self.learner.algorithm.sampling_rounds
        sampled: list[Trajectory] = []
        metrics: dict[str, list[float]] = {}
        for attempt in range(rounds):
            params = replace(self.sampling, seed=self.config.seed + ((self.problems_used + 1) << 64))
            problems = [self._next_problem() for _ in range(wanted)]
            rollout = self.collector.collect(problems, params, self.steps_done, self.config.steps)
            sampled += [replace(t, group=t.group + attempt * wanted) for t in rollout.trajectories]
            for name, value in rollout.metrics.items():
                metrics.setdefault(name, []).append(value)
            useful = [group for group in _groups(sampled) if _varies(group)][:wanted]
            if len(useful) == wanted:
                break
        batch = list(itertools.chain(*useful)) if rounds > 1 and useful else sampled
        return batch, Rollout(sampled, {name: fmean(values) for name, values in metrics.items()})

    def _next_problem(self) -> Problem:
        epoch, index = divmod(self.problems_used, len(self.problems))
        if epoch != self._epoch:
            shuffler = random.Random(f"{self.config.seed} {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.problems, len(self.problems))
        self.problems_used += 1
        return self._order[index]


def _groups(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    return [list(group) for _, group in itertools.groupby(trajectories, lambda trajectory: trajectory.group)]


def _varies(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group} - {None}) > 1
