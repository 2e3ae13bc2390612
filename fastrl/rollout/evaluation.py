"""How well a policy does on some problems."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fastrl.types import Trajectory


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _grade(trajectory: Trajectory) -> float:
    """What the first reward function that applies gave. In the sum, a length penalty would hide a success."""
    values = [*trajectory.info.get("rewards", {}).values(), trajectory.reward]
    return next(value for value in values if value is not None)


def summarise(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """An episode is correct if its grade is at least 1. Those that could not be scored are left out.

    `score`, the mean grade, is there only if every grade lies from 0 to 1.
    """
    graded = [(t, _grade(t)) for t in trajectories if t.reward is not None]
    if not graded:
        raise ValueError("no completion could be scored: the reward functions returned None for all of them")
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
    lengths = {
        "length": [len(t.logprobs) for t in trajectories],
        "length_correct": [len(t.logprobs) for t, grade in graded if grade >= 1],
        "length_wrong": [len(t.logprobs) for t, grade in graded if grade < 1],
    }
    result |= {name: fmean(values) for name, values in lengths.items() if values}
    result["length_max"] = max(lengths["length"])
    result["truncated"] = fmean(not t.terminated for t in trajectories)
    return result


def problem_rewards(trajectories: Sequence[Trajectory]) -> list[float | None]:
    """The mean reward of each problem, in order."""
    groups: dict[int, list[float]] = {trajectory.group: [] for trajectory in trajectories}
    for trajectory in trajectories:
        if trajectory.reward is not None:
            groups[trajectory.group].append(trajectory.reward)
    return [fmean(rewards) if rewards else None for rewards in groups.values()]


def win_rate(before: Sequence[float | None], after: Sequence[float | None]) -> float:
    """The share of the problems whose reward rose. A tie counts half, and so does an unscored problem."""
    return fmean(
        0.5 if old is None or new is None or old == new else new > old
        for old, new in zip(before, after, strict=True)
    )
