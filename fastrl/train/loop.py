"""The RL loop: sample, score, update, hand the new weights to the engine."""

import itertools
import random
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from fastrl.engine import SamplingParams
from fastrl.envs.base import HELD_OUT_SEEDS
from fastrl.rollout import evaluation
from fastrl.rollout.collector import Collector
from fastrl.train.base_loop import Activity, Assessment, BaseLoop
from fastrl.train.learner import Learner
from fastrl.train.memory import return_freed_memory
from fastrl.train.updater import Metrics
from fastrl.types import Problem, Trajectory

if TYPE_CHECKING:
    from fastrl.train.config import TrainConfig

DEAD_BATCHES = 3  # after this many in a row with every episode lost, the environment is taken to be broken
TOTALS = ("scoring_seconds", "lost_episodes", "overflows")  # added up over sampling rounds, not averaged


class Samples(NamedTuple):
    batch: list[Trajectory]  # to learn from
    sampled: list[Trajectory]  # all that it took to fill the batch
    reward_metrics: dict[str, float]
    seconds: float


class Loop(BaseLoop):
    learner: Learner
    config: "TrainConfig"

    def __init__(
        self,
        collector: Collector,
        learner: Learner,
        problems: Sequence[Problem],
        sampling: SamplingParams,
        held_out: Sequence[Problem] = (),
    ) -> None:
        super().__init__(learner, collector.engine.tokenizer)
        self.collector, self.problems, self.sampling, self.held_out = collector, problems, sampling, held_out
        self.problems_used = self._dead_batches = 0
        self._epoch, self._order = -1, list[Problem]()

    def describe(self) -> list[str]:
        config, engine = self.config, self.collector.engine
        how = "native engine" if engine.native else "transformers fallback"
        dtype = str(engine.dtype).removeprefix("torch.")
        task = " on ".join(filter(None, [config.env, config.data])) or "generated sums"
        size = f"{len(self.problems)} problems" if self.problems[0].prompt else "a new seed for each problem"
        return [
            f"{config.model} by {config.algorithm} ({how}, {engine.device}, {dtype})",
            f"{task}: {size}, and {len(self.held_out)} held out",
        ]

    def sample(self) -> Samples:
        start = time.perf_counter()
        wanted, rounds = self.config.prompts_per_step, self.learner.algorithm.sampling_rounds
        sampled: list[Trajectory] = []
        metrics: dict[str, list[float]] = {}
        for attempt in range(rounds):
            first = self.problems_used + attempt * wanted
            problems, params = self.batch_from(first)
            rollout = self.collector.collect(problems, params, self.steps_done, self.steps)
            sampled += [replace(t, group=t.group + attempt * wanted) for t in rollout.trajectories]
            for name, value in rollout.metrics.items():
                metrics.setdefault(name, []).append(value)
            useful = [group for group in groups_of(sampled) if _varies(group)][:wanted]
            if len(useful) == wanted:
                break
        self._dead_batches = self._dead_batches + 1 if all("error" in t.info for t in sampled) else 0
        if self._dead_batches >= DEAD_BATCHES:
            cause = sampled[0].info["error"]
            raise ValueError(f"the environment failed in every episode of {DEAD_BATCHES} batches: {cause}")
        batch = list(itertools.chain(*useful)) if rounds > 1 and useful else sampled
        means = {name: (sum if name in TOTALS else fmean)(values) for name, values in metrics.items()}
        return Samples(batch, sampled, means, time.perf_counter() - start)

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        start = time.perf_counter()
        update_metrics = self._update(samples.batch)
        self.steps_done += 1
        self.problems_used += len(groups_of(samples.sampled))

        metrics = {"step": self.steps_done, **rollout_metrics(samples), **update_metrics}
        metrics["step_seconds"] = samples.seconds + time.perf_counter() - start
        advantages = dict(zip(map(id, samples.batch), self.learner.advantages.tolist(), strict=True))
        return metrics, [_with_advantages(t, advantages.get(id(t), [])) for t in samples.sampled]

    def _update(self, batch: list[Trajectory]) -> Metrics:
        with self.collector.engine._training(self.learner.model) as spare:
            metrics = self.learner.update(batch, spare)
        return_freed_memory()
        return metrics

    def _refresh_engine(self) -> None:
        self.collector.engine.update_weights(self.learner.model.named_parameters())

    def batch_from(self, first: int) -> tuple[list[Problem], SamplingParams]:
        """A step's worth of the run's problems, and the random draws that go with them."""
        problems = [self.problem(first + i) for i in range(self.config.prompts_per_step)]
        return problems, replace(self.sampling, seed=self.config.seed + ((first + 1) << 64))

    def problem(self, number: int) -> Problem:
        """The run's `number`th."""
        epoch, index = divmod(number, len(self.problems))
        if epoch != self._epoch:
            shuffler = random.Random(f"{self.config.seed} {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.problems, len(self.problems))
        problem = self._order[index]
        return seeded(problem, f"{self.config.seed} {number}") if self.collector.make_env else problem

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        params = evaluation.sampling(self.sampling, self.config.eval_samples, self.config.eval_temperature)
        return evaluation.episodes(self.collector, self.held_out, params, activity)

    def assess(self, activity: Activity) -> Assessment:
        trajectories = self.held_out_episodes(activity)
        result = evaluation.summarise(trajectories) if trajectories else {}
        return {"result": result, "rewards": evaluation.problem_rewards(trajectories)}

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        """Two figures from 0 to 1. A reward on another scale has no score, but it does have a win rate."""
        old, new = before["result"], after["result"]
        figures: tuple[str | None, float | None, float | None] = (None, None, None)
        if "score" in old and "score" in new:
            figures = ("score", old["score"], new["score"])
        elif old:
            figures = ("win_rate", 0.5, evaluation.win_rate(before["rewards"], after["rewards"]))
        return dict(zip(("eval_metric", "eval_before", "eval_after"), figures, strict=True))

    def state(self) -> dict[str, Any]:
        return {
            "problems_used": self.problems_used,
            "policy_version": self.collector.engine.version,
            "prompts": self._fingerprint(),
            "kl_coef": self.learner.kl_coef,
        }

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        if state["prompts"] != self._fingerprint():  # held-out prompts may have been trained on
            raise ValueError(f"the prompts in {self.config.data} have changed since")
        self._refresh_engine()
        self.collector.engine.version, self.problems_used = state["policy_version"], state["problems_used"]
        self.learner.kl_coef = state.get("kl_coef", self.config.kl_coef)

    def _fingerprint(self) -> int:
        """Of the prompts alone: an answer that broke a reward function may be mended."""
        checksum = 0
        for problem in self.problems:
            checksum = zlib.crc32(ascii(problem.prompt).encode(), checksum)
        return checksum


def seeded(problem: Problem, key: str) -> Problem:
    """With an environment's seed for training, which depends on `key` alone."""
    seed = random.Random(key).randrange(HELD_OUT_SEEDS, 1 << 31)
    return replace(problem, seed=seed, source=problem.source or f"seed {seed}")


def rollout_metrics(samples: Samples) -> Metrics:
    sampled = samples.sampled
    rewards = [reward for trajectory in sampled if (reward := trajectory.reward) is not None]
    logprobs = [logp for trajectory in sampled for logp in trajectory.logprobs]
    return {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "entropy": -fmean(logprobs) if logprobs else None,
        "length": len(logprobs) / len(sampled),
        **evaluation.lengths_by_grade(sampled),
        "truncated": fmean(not trajectory.terminated for trajectory in sampled),
        "flat_groups": fmean(not _varies(group) for group in groups_of(sampled)),
        "tokens_per_second": len(logprobs) / samples.seconds,
        "rollout_seconds": samples.seconds,
        **samples.reward_metrics,
    }


def groups_of(trajectories: Sequence[Trajectory]) -> list[list[Trajectory]]:
    return [list(group) for _, group in itertools.groupby(trajectories, lambda trajectory: trajectory.group)]


def _varies(group: list[Trajectory]) -> bool:
    return len({trajectory.reward for trajectory in group} - {None}) > 1


def _with_advantages(trajectory: Trajectory, padded: list[float]) -> Trajectory:
    """One number if all its actions share it, else one for each."""
    values = [round(value, 4) for value in padded[: len(trajectory.logprobs)]] or [0.0]
    advantages = values[0] if len(set(values)) == 1 else values
    return replace(trajectory, info={**trajectory.info, "advantages": advantages})
