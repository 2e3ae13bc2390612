"""How well a policy does on some problems."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from fastrl.engine import SamplingParams
from fastrl.rollout.collector import Rollout
from fastrl.types import Problem, Trajectory

EVAL_BATCH = 1024  # episodes


class Collects(Protocol):
    """A `Collector`, or something that stands in for one."""

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout: ...


def sampling(params: SamplingParams, samples: int, temperature: float | None) -> SamplingParams:
    """Unless told otherwise, one sample is greedy."""
    return replace(params, n=samples, temperature=float(samples > 1) if temperature is None else temperature)


def episodes(
    collector: Collects,
    problems: Sequence[Problem],
    params: SamplingParams,
    activity: Callable[[str, int, int], None],
) -> list[Trajectory]:
    trajectories = []
    batch = max(1, EVAL_BATCH // params.n)
    for first in range(0, len(problems), batch):
        activity("evaluating", first, len(problems))
        rollout = collector.collect(problems[first : first + batch], params)
        trajectories += [replace(t, group=first + t.group) for t in rollout.trajectories]
    return trajectories


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Returns the chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def grades(trajectories: Sequence[Trajectory]) -> list[tuple[Trajectory, float]]:
    """Grades each scored episode by its environment's verdict or pay, or else by its first reward.

    In the sum of the rewards, a length penalty would hide a success.
    """
    scored = [t for t in trajectories if t.reward is not None]
    if any("success" in t.info for t in scored):
        return [(t, t.info.get("success", 0.0)) for t in scored]
    if any(t.info.get("env_reward") for t in scored):
        return [(t, t.info.get("env_reward", 0.0)) for t in scored]
    return [
        (t, next(x for x in [*t.info.get("rewards", {}).values(), t.reward] if x is not None)) for t in scored
    ]


def lengths_by_grade(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    graded = grades(trajectories)
    lengths = {
        "length_correct": [len(t.logprobs) for t, grade in graded if grade >= 1],
        "length_wrong": [len(t.logprobs) for t, grade in graded if grade < 1],
    }
    return {name: fmean(values) if values else None for name, values in lengths.items()}


def summarise(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """An episode is correct if its grade is at least 1. Those that could not be scored are left out.

    `score`, the mean grade, is there only if every grade lies from 0 to 1.
    """
    graded, errors = grades(trajectories), [t.info["error"] for t in trajectories if "error" in t.info]
    if errors and not graded:
        raise ValueError(f"the agent or the environment failed in every episode: {errors[0]}")
    if not graded:
        played = any(isinstance(t.info.get("completion"), list) for t in trajectories)
        who = "the agent or the environment" if played else "the reward functions"
        raise ValueError(f"no completion could be scored: {who} returned None for all of them")
    groups = defaultdict(list)
    for trajectory, grade in graded:
        groups[trajectory.group].append(grade >= 1)
    result = {"problems": len(groups), "accuracy": fmean(grade >= 1 for _, grade in graded)}
    if all(0 <= grade <= 1 for _, grade in graded):
        result["score"] = fmean(grade for _, grade in graded)
    result["reward"] = fmean(t.reward for t in trajectories if t.reward is not None)
    samples = min(map(len, groups.values()))
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        result[f"pass@{k}"] = fmean(pass_at_k(len(group), sum(group), k) for group in groups.values())
    result["length"] = fmean(len(t.logprobs) for t in trajectories)
    result |= {name: value for name, value in lengths_by_grade(trajectories).items() if value is not None}
    result["length_max"] = max(len(t.logprobs) for t in trajectories)
    if errors or any(isinstance(t.info.get("completion"), list) for t in trajectories):
        result |= {"turns": fmean(len(t.turns) for t, _ in graded), "lost_episodes": len(errors)}
        if wins := [len(t.turns) for t, grade in graded if grade >= 1]:
            result["turns_per_win"] = fmean(wins)
    result["truncated"] = fmean(not t.terminated for t in trajectories)
    return result


def problem_rewards(trajectories: Sequence[Trajectory]) -> list[float | None]:
    """Returns the mean reward of each problem, in order."""
    groups: dict[int, list[float]] = {trajectory.group: [] for trajectory in trajectories}
    for trajectory in trajectories:
        if trajectory.reward is not None:
            groups[trajectory.group].append(trajectory.reward)
    return [fmean(rewards) if rewards else None for rewards in groups.values()]


def win_rate(before: Sequence[float | None], after: Sequence[float | None]) -> float:
    """Returns the share of the problems whose reward rose. A tie or an unscored problem counts half."""
    return fmean(
        0.5 if old is None or new is None or old == new else new > old
        for old, new in zip(before, after, strict=True)
    )
