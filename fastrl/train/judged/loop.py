"""The RL loop with a judge. Self-play always averages 0.5, so progress is measured against the start."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from fastrl.engine import SamplingParams
from fastrl.rewards.answers import Answer
from fastrl.rewards.judges.base import Pair
from fastrl.rollout import evaluation
from fastrl.rollout.collector import Collector
from fastrl.train.base_loop import Activity, Assessment
from fastrl.train.judged.collectors import Preferring, converted
from fastrl.train.judged.queries import Oracle, pair_of
from fastrl.train.loop import Loop, Samples
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics
from fastrl.types import Trajectory

OPPONENT_STREAM = 1 << 63  # added to the seed: on the same draws, the least improvement would win every time


class JudgedLoop(Loop):
    def __init__(
        self, collector: Collector, learner: Any, task: Task, sampling: SamplingParams, oracle: Oracle
    ) -> None:
        paying = converted(collector, Preferring, judge=oracle.training)
        super().__init__(paying, learner, task.problems, sampling, task.held_out)
        self.oracle, self.examiner = oracle, collector
        self.opponent: list[Answer | None] | None = None  # the starting policy's held-out answers

    def describe(self) -> list[str]:
        each_evaluation = len(self.held_out) * self.config.eval_samples
        cost = f"at most {self.most_queries()} queries a step, and {each_evaluation} for an evaluation"
        return [*super().describe(), f"judged by {self.oracle.judge.source}: {cost}"]

    def most_queries(self) -> int:
        groups = self.config.prompts_per_step * self.learner.algorithm.sampling_rounds
        return groups * math.comb(self.sampling.n, 2)

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        metrics, trajectories = super().learn(samples)
        return metrics | {"queries": self.oracle.training.queries}, trajectories

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        params = evaluation.sampling(self.sampling, self.config.eval_samples, self.config.eval_temperature)
        if self.opponent is None:
            params = replace(params, seed=self.config.seed + OPPONENT_STREAM)
        return evaluation.episodes(self.examiner, self.held_out, params, activity)

    def assess(self, activity: Activity) -> Assessment:
        """The first call meets the starting policy, and asks the judge nothing."""
        config, trajectories = self.config, self.held_out_episodes(activity)
        result = _summary(trajectories)
        if self.opponent is None:
            self.opponent = [None if "error" in t.info else t.info["completion"] for t in trajectories]
            return {"result": result}
        activity("judging", 0, len(trajectories))
        pairs = [
            pair_of(self.held_out[t.group], t, other)
            for t, other in zip(trajectories, self.opponent, strict=True)
            if other is not None and "error" not in t.info
        ]
        if not evaluation.sampling(self.sampling, config.eval_samples, config.eval_temperature).temperature:
            _warn_of_repeats(pairs)
        labels = [p for p in self.oracle.evaluation.compare(pairs) if p is not None]
        if labels:
            result |= {"win_rate": win_rate(labels), "preference": fmean(labels)}
        return {"result": result | {"compared": len(labels), "queries": self.oracle.evaluation.queries}}

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        rate = after["result"].get("win_rate")
        return {
            "eval_metric": None if rate is None else "win_rate",
            "eval_before": None if rate is None else 0.5,
            "eval_after": rate,
            "queries": self.oracle.training.queries,
            "eval_queries": self.oracle.evaluation.queries,
        }

    def state(self) -> dict[str, Any]:
        return super().state() | {"opponent": self.opponent}

    def tensors(self) -> dict[str, Tensor]:
        tallies = {"queries": self.oracle.training.tensor(), "eval_queries": self.oracle.evaluation.tensor()}
        return super().tensors() | tallies

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().restore(state, tensors)
        self.opponent = state["opponent"]
        self.oracle.training.restore(tensors["queries"])
        self.oracle.evaluation.restore(tensors["eval_queries"])


def win_rate(labels: Sequence[float]) -> float:
    return fmean(0.5 if p == 0.5 else p > 0.5 for p in labels)


def _warn_of_repeats(pairs: Sequence[Pair]) -> None:
    """Greedy policies hold one conversation for each opening, and an environment may have few."""
    if 2 * (different := len({ascii((pair.prompt, pair.a, pair.b)) for pair in pairs})) < len(pairs):
        message = f"{len(pairs)} held-out comparisons repeat {different}: set --eval-temperature 1"
        warnings.warn(f"fastrl: {message} for a win rate that rests on more", RuntimeWarning, stacklevel=2)


def _summary(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    if any(t.reward is not None or "error" in t.info for t in trajectories):
        return evaluation.summarise(trajectories)
    if not trajectories:
        return {}
    lengths, cut_off = [len(t.logprobs) for t in trajectories], [not t.terminated for t in trajectories]
    return {"length": fmean(lengths), "truncated": fmean(cut_off)}
