"""What finished episodes earned: reward functions' scores, and the figures of a batch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from fastrl.rewards.scoring import RewardError, Scorer
from fastrl.types import Problem, Trajectory


def scored(
    trajectories: list[Trajectory], problems: Sequence[Problem], scorer: Scorer, step: int, max_steps: int
) -> tuple[list[Trajectory], dict[str, float]]:
    played = {i: t for i, t in enumerate(trajectories) if "error" not in t.info}
    scores = scorer.score(
        [replace(problems[t.group], prompt=t.info["prompt"]) for t in played.values()],
        [t.info["completion"] for t in played.values()],
        [[t.token_ids[position] for position in t.actions] for t in played.values()],
        step=step,
        max_steps=max_steps,
        groups=[t.group for t in played.values()],
    )
    for name, column in scores.extras.items():
        if len(column) != len(played):
            raise RewardError(f"log_extra({name!r}) got {len(column)} values for {len(played)} completions")

    result = list(trajectories)
    for row, (index, trajectory) in enumerate(played.items()):
        info: dict[str, Any] = {"rewards": {name: column[row] for name, column in scores.by_function.items()}}
        if trajectory.reward is not None:
            info["env_reward"] = trajectory.reward
        if scores.extras:
            info["extras"] = {name: column[row] for name, column in scores.extras.items()}
        result[index] = replace(paid(trajectory, scores.total[row]), info=info | {**trajectory.info})
        if row in scores.lost:  # what the environment paid is only a part of its reward
            turns = [replace(turn, reward=None) for turn in trajectory.turns]
            result[index] = replace(
                trajectory, turns=turns, info={**trajectory.info, "error": scores.lost[row]}
            )
    columns = {f"rewards/{name}": column for name, column in scores.by_function.items()}
    logged = {f"rewards/{name}": value for name, value in scores.metrics.items()}
    return result, logged | means(columns)


def paid(trajectory: Trajectory, reward: float | None) -> Trajectory:
    """A score of the whole episode is final, so no observation is left for a critic to bootstrap from."""
    if reward is None:
        return trajectory
    *earlier, last = trajectory.turns
    return replace(
        trajectory,
        token_ids=trajectory.token_ids[: last.end],
        turns=[*earlier, replace(last, reward=reward if last.reward is None else last.reward + reward)],
        branches=tuple(start for start in trajectory.branches if start < last.end),
    )


def env_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    played = [t for t in trajectories if "error" not in t.info]
    columns: dict[str, list[float]] = defaultdict(list)
    for trajectory in played:
        for name, value in trajectory.info.get("metrics", {}).items():
            columns[f"env/{name}"].append(value)
    columns["turns"] = [len(t.turns) for t in played]
    if any("success" in t.info for t in played):
        columns["success"] = [t.info.get("success", 0.0) for t in played]
    counts = {
        "lost_episodes": len(trajectories) - len(played),
        "overflows": sum("overflow" in t.info for t in played),
    }
    return means(columns) | counts


def means(columns: Mapping[str, Iterable[float | None]]) -> dict[str, float]:
    given = {name: [value for value in column if value is not None] for name, column in columns.items()}
    return {name: fmean(values) for name, values in given.items() if values}
