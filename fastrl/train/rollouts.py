"""The source and the evaluator of reinforcement learning: episodes that the present policy plays."""

import itertools
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Any

from fastrl.engine import Engine, SamplingParams
from fastrl.envs.base import HELD_OUT_SEEDS
from fastrl.rollout import evaluation
from fastrl.rollout.evaluation import Collects
from fastrl.run.inputs import checksum
from fastrl.train.parts import Activity, Batch, Evaluation, Evaluator, Metrics, Part, Source, State, outcome
from fastrl.types import Problem, Trajectory

DEAD_BATCHES = 3  # after this many in a row with every episode lost, the environment is taken to be broken
TOTALS = ("scoring_seconds", "lost_episodes", "overflows")  # added up over sampling rounds, not averaged


@dataclass
class ProblemOrder(Part):
    """The problems that a run meets and their random draws, which follow from its seed alone."""

    problems: Sequence[Problem]
    seed: int
    batch_size: int
    sampling: SamplingParams
    needs_seeds: bool = False  # as an environment does
    name: str | None = None  # of the data
    used: int = 0
    _shuffled: tuple[int, list[Problem]] = field(default=(-1, []), init=False, repr=False)

    def batch(self, first: int) -> tuple[list[Problem], SamplingParams]:
        """Returns the problems from the run's `first`th on, and how to sample them."""
        problems = [self._problem(first + i) for i in range(self.batch_size)]
        return problems, replace(self.sampling, seed=self.seed + ((first + 1) << 64))

    def _problem(self, number: int) -> Problem:
        epoch, index = divmod(number, len(self.problems))
        if epoch != self._shuffled[0]:
            shuffler = random.Random(f"{self.seed} {epoch}")
            self._shuffled = epoch, shuffler.sample(self.problems, len(self.problems))
        problem = self._shuffled[1][index]
        return seeded(problem, f"{self.seed} {number}") if self.needs_seeds else problem

    def advance(self, batch: Batch) -> None:
        self.used = batch.problems_used

    def state(self) -> State:
        return {"problems_used": self.used, "prompts": checksum(p.prompt for p in self.problems)}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["prompts"] != self.state()["prompts"]:  # held-out prompts may have been trained on
            raise ValueError(f"the prompts in {self.name} have changed since")
        self.used = state["problems_used"]


@dataclass
class Rollouts(Source):
    """With several `rounds`, it samples further batches to replace the groups whose rewards are all equal."""

    order: ProblemOrder
    collector: Collects
    engine: Engine
    steps: int  # of the run, which reward functions may ask for
    rounds: int = 1
    version: int = 0  # counts the steps that changed the weights
    _dead_batches: int = 0

    def sample(self, step: int) -> Batch:
        start, wanted = time.perf_counter(), self.order.batch_size
        sampled: list[Trajectory] = []
        columns: dict[str, list[float]] = {}
        for offset in range(0, self.rounds * wanted, wanted):
            rollout = self.collector.collect(*self.order.batch(self.order.used + offset), step, self.steps)
            sampled += [replace(t, group=t.group + offset) for t in rollout.trajectories]
            for name, value in rollout.metrics.items():
                columns.setdefault(name, []).append(value)
            useful = [group for group in groups_of(sampled) if _varies(group)][:wanted]
            if len(useful) == wanted:
                break
        self._dead_batches = self._dead_batches + 1 if all("error" in t.info for t in sampled) else 0
        if self._dead_batches >= DEAD_BATCHES:
            cause = sampled[0].info["error"]
            raise ValueError(
                f"the agent or the environment failed in every episode of {DEAD_BATCHES} batches: {cause}"
            )
        metrics = rollout_metrics(sampled, time.perf_counter() - start)
        metrics |= {name: (sum if name in TOTALS else fmean)(values) for name, values in columns.items()}
        episodes = list(itertools.chain(*useful)) if self.rounds > 1 and useful else sampled
        used = self.order.used + offset + wanted
        return Batch(episodes, logged=sampled, metrics=metrics, problems_used=used)

    def advance(self, batch: Batch) -> None:
        self.order.advance(batch)
        self.engine.version = self.version = self.version + bool(batch.metrics["trained_tokens"])

    def state(self) -> State:
        return self.order.state() | {"policy_version": self.version}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)
        self.engine.version = self.version = state["policy_version"]


@dataclass
class HeldOutRewards(Evaluator):
    collector: Collects
    problems: Sequence[Problem]
    sampling: SamplingParams
    needs_rewards: bool = True  # if not, episodes that nothing has scored are no error

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        return self.score(self.play(activity), activity)

    def play(self, activity: Activity) -> list[Trajectory]:
        return evaluation.episodes(self.collector, self.problems, self.sampling, activity)

    def score(self, episodes: Sequence[Trajectory], activity: Activity) -> Evaluation:
        rewarded = any(t.reward is not None or "error" in t.info for t in episodes)
        result = evaluation.summarise(episodes) if episodes and (rewarded or self.needs_rewards) else {}
        return {"result": result or lengths(episodes), "rewards": evaluation.problem_rewards(episodes)}

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        """A reward that does not lie between 0 and 1 has no score, but it does have a win rate."""
        old, new = before["result"], after["result"]
        if "score" in old and "score" in new:
            return outcome("score", old["score"], new["score"])
        rated = any(reward is not None for reward in before["rewards"])
        return outcome(
            "win_rate", 0.5, evaluation.win_rate(before["rewards"], after["rewards"]) if rated else None
        )


def lengths(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Returns what can be said of episodes that have no reward."""
    if not episodes:
        return {}
    return {
        "length": fmean(len(t.logprobs) for t in episodes),
        "truncated": fmean(not t.terminated for t in episodes),
    }


def seeded(problem: Problem, key: str) -> Problem:
    """Gives the problem an environment's seed for training, which depends on `key` alone."""
    seed = random.Random(key).randrange(HELD_OUT_SEEDS, 1 << 31)
    return replace(problem, seed=seed, source=problem.source or f"seed {seed}")


def rollout_metrics(sampled: Sequence[Trajectory], seconds: float) -> Metrics:
    rewards = [reward for trajectory in sampled if (reward := trajectory.reward) is not None]
    logprobs = [logp for trajectory in sampled for logp in trajectory.logprobs]
    return {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "entropy": -fmean(logprobs) if logprobs else None,
        **lengths(sampled),
        **evaluation.lengths_by_grade(sampled),
        "flat_groups": fmean(not _varies(group) for group in groups_of(sampled)),
        "tokens_per_second": len(logprobs) / seconds,
        "rollout_seconds": seconds,
    }


def groups_of(trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
    return [list(group) for _, group in itertools.groupby(trajectories, lambda trajectory: trajectory.group)]


def _varies(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group} - {None}) > 1
