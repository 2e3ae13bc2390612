"""Learning from a judge as the run goes.

Self-play always averages 0.5, so progress is measured against the answers of the starting policy.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fastrl.config.base import FROM_PYTHON
from fastrl.config.train import TrainConfig
from fastrl.engine import SamplingParams
from fastrl.parallel import Ranks
from fastrl.rewards.answers import Answer, same
from fastrl.rewards.judges.base import Judge, Pair
from fastrl.rewards.judges.function import FunctionJudge
from fastrl.rewards.judges.group_reward import preference_reward
from fastrl.rewards.judges.labels import LabelStore, Remembering, pair_key
from fastrl.rewards.judges.person import PersonJudge
from fastrl.rewards.loading import load_judge
from fastrl.rollout.collector import Rollout
from fastrl.rollout.evaluation import Collects
from fastrl.rollout.outcomes import paid
from fastrl.run.stopping import SIGNALS
from fastrl.train.loop import Loop
from fastrl.train.parts import Activity, Batch, Evaluation, Evaluator, Part, State, outcome
from fastrl.train.rollouts import HeldOutRewards, Rollouts
from fastrl.types import Problem, Trajectory

GivenJudge = Judge | Callable[..., Any] | str | None
OPPONENT_STREAM = 1 << 63  # added to the seed: on the same draws, the least improvement would win every time


def with_judge(loop: Loop, config: TrainConfig, oracle: "Oracle") -> Loop:
    """Has the judge's preferences pay the episodes of a loop of plain reinforcement learning."""
    source, held_out = loop.source, loop.evaluator
    assert isinstance(source, Rollouts)
    assert isinstance(held_out, HeldOutRewards)
    most = config.prompts_per_step * source.rounds * math.comb(config.group_size, 2)
    queries = Queries(oracle)
    paying = replace(source, collector=Preferring(source.collector, queries))
    return replace(loop, source=paying, evaluator=WinRate(held_out, oracle, queries, most), extras=[queries])


def naming(config: TrainConfig, judge: GivenJudge) -> TrainConfig:
    """Names in the config a judge that was given in Python, so that the run cannot resume with another."""
    if config.tasks and (config.judge or judge):
        raise ValueError("a sequence of tasks is scored by rewards, and cannot have a judge")
    if judge is not None:
        return config.but(judge=judge if isinstance(judge, str) else _as_judge(judge).source + FROM_PYTHON)
    if config.judge is None and config.algorithm in ("sea", "mtpo"):
        raise ValueError(f"{config.algorithm} learns from preferences: name a --judge")
    if config.judge is None and config.labels:
        raise ValueError("labels is the file for a judge's labels: name a --judge")
    if config.judge and config.judge.endswith(FROM_PYTHON):
        raise ValueError(f"the judge {config.judge} must be passed as judge= in Python")
    return config


@contextlib.contextmanager
def opened(config: TrainConfig, given: GivenJudge, ranks: Ranks) -> Iterator["Oracle"]:
    """Loads the judge, so that a wrong name or file fails before anything slow."""
    if config.group_size < 2 and not config.reward_pairs:
        raise ValueError("a judge compares the samples of a group: group_size must be at least 2")
    judge, shared, by_name = None, None, given is None or isinstance(given, str)
    if not ranks.rank:
        shared = LabelStore(config.labels) if config.labels else None
        if by_name:
            judge = load_judge(str(config.judge), device=config.device, timeout=config.reward_timeout)
        else:
            judge = _as_judge(given, config.reward_timeout)
    try:
        yield Oracle(judge, shared, ranks)
    finally:
        if by_name and isinstance(judge, PersonJudge):
            judge.close()


def _as_judge(given: Any, timeout: float | None = None) -> Judge:
    if isinstance(given, type) or not (isinstance(given, Judge) or callable(given)):
        raise TypeError(f"judge must be a Judge, a function (prompt, a, b) or a name, not {given!r:.80}")
    return given if isinstance(given, Judge) else FunctionJudge(given, timeout=timeout)


class Oracle:
    """The judge as a run sees it. The first rank asks it and keeps its labels, and all get the answers."""

    def __init__(self, judge: Any, shared: LabelStore | None, ranks: Ranks) -> None:
        self._judge, self._shared, self._ranks = judge, shared, ranks
        self.default_file: Path | None = None  # for the labels, unless they are shared
        self.source: str = self.ask(lambda judge: judge.source)

    def ask(self, question: Callable[[Any], Any]) -> Any:
        def answer() -> Any:
            with SIGNALS.allowed():  # a person may take long
                return question(self._judge)

        return self._ranks.first(answer)

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        return self.ask(lambda _: self._remembering.compare(pairs)) if pairs else []

    @functools.cached_property
    def _remembering(self) -> Remembering:
        """It is made on first use, so that a run which never began leaves no file."""
        return Remembering(self._judge, self.default_file if self._shared is None else self._shared)


class Queries(Part):
    """Counts the different pairs that need a label, whether it was asked for now or is found in the file.

    So the count is what a run would cost alone, and a step that is taken again adds nothing to it.
    """

    def __init__(self, oracle: Oracle, name: str = "queries") -> None:
        self._oracle, self._name, self.source = oracle, name, oracle.source
        self._seen: set[int] = set()

    @property
    def count(self) -> int:
        return len(self._seen)

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        labels = self._oracle.compare(pairs)
        self._seen |= {int.from_bytes(pair_key(pair)[0][:7]) for pair in pairs if not same(pair.a, pair.b)}
        return labels

    def advance(self, batch: Batch) -> None:
        batch.metrics[self._name] = self.count

    def state(self) -> State:
        return {self._name: torch.tensor(sorted(self._seen), dtype=torch.int64)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._seen = set(state[self._name].tolist())


@dataclass
class Preferring:
    """Adds to each episode's reward its mean probability of beating the others of its group."""

    collector: Collects
    judge: Judge

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        trajectories, metrics = self.collector.collect(problems, params, step, max_steps)
        played = {i: t for i, t in enumerate(trajectories) if "error" not in t.info}
        names = {name for problem in problems for name in problem.columns}
        arguments = {name: [problems[t.group].columns.get(name) for t in played.values()] for name in names}
        arguments["prompts"] = [t.info["prompt"] for t in played.values()]
        arguments["completions"] = [t.info["completion"] for t in played.values()]
        arguments["groups"] = [t.group for t in played.values()]
        for index, share in zip(played, preference_reward(self.judge)(**arguments), strict=True):
            trajectories[index] = with_preference(played[index], share)
        return Rollout(trajectories, metrics)


@dataclass
class WinRate(Evaluator):
    """The first evaluation only notes the starting policy's answers, and asks the judge nothing."""

    held_out: HeldOutRewards
    oracle: Oracle
    training: Queries | None = None
    most_queries: int = 0  # in a step of training
    opponent: list[Answer | None] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.held_out = replace(self.held_out, needs_rewards=False)
        self.queries = Queries(self.oracle, "eval_queries")

    def describe(self) -> list[str]:
        each = len(self.held_out.problems) * self.held_out.sampling.n
        cost = f"at most {self.most_queries} queries a step, and {each} for an evaluation"
        return [f"judged by {self.oracle.source}: {cost}"]

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        return self.score(self.play(activity), activity)

    def play(self, activity: Activity) -> list[Trajectory]:
        sampling = self.held_out.sampling
        if self.opponent is None:
            sampling = replace(sampling, seed=(sampling.seed or 0) + OPPONENT_STREAM)
        return replace(self.held_out, sampling=sampling).play(activity)

    def score(self, episodes: Sequence[Trajectory], activity: Activity) -> Evaluation:
        result = self.held_out.score(episodes, activity)["result"]
        if self.opponent is None:
            self.opponent = [None if "error" in t.info else t.info["completion"] for t in episodes]
            return {"result": result}
        activity("judging", 0, len(episodes))
        pairs = [
            pair_of(self.held_out.problems[t.group], t, other)
            for t, other in zip(episodes, self.opponent, strict=True)
            if other is not None and "error" not in t.info
        ]
        if not self.held_out.sampling.temperature:
            _warn_of_repeats(pairs)
        if labels := [p for p in self.queries.compare(pairs) if p is not None]:
            result |= {"win_rate": win_rate(labels), "preference": fmean(labels)}
        return {"result": result | {"compared": len(labels), "queries": self.queries.count}}

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        costs = {"queries": self.training.count if self.training else 0, "eval_queries": self.queries.count}
        return outcome("win_rate", 0.5, after["result"].get("win_rate")) | costs

    def state(self) -> State:
        return {"opponent": self.opponent} | self.queries.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.opponent = state["opponent"]
        self.queries.restore(state)


def pair_of(problem: Problem, trajectory: Trajectory, other: Answer) -> Pair:
    return Pair(trajectory.info["prompt"], trajectory.info["completion"], other, problem.columns)


def with_preference(trajectory: Trajectory, share: float | None) -> Trajectory:
    """An episode that was never compared has no reward at all: its environment's 0 would read as a defeat."""
    trajectory = replace(trajectory, info={**trajectory.info, "preference": share})
    if share is None:
        return replace(trajectory, turns=[replace(turn, reward=None) for turn in trajectory.turns])
    return paid(trajectory, share)


def win_rate(labels: Sequence[float]) -> float:
    return fmean(0.5 if p == 0.5 else p > 0.5 for p in labels)


def _warn_of_repeats(pairs: Sequence[Pair]) -> None:
    """Greedy policies hold one conversation for each opening, and an environment may have few."""
    if 2 * (different := len({ascii((pair.prompt, pair.a, pair.b)) for pair in pairs})) < len(pairs):
        message = f"{len(pairs)} held-out comparisons repeat {different}: set --eval-temperature 1"
        warnings.warn(f"fastrl: {message} for a win rate that rests on more", RuntimeWarning, stacklevel=2)
