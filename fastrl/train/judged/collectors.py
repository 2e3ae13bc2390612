"""Collectors for a judge: one that pays by its preferences, and one for many first replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from fastrl.engine import SamplingParams
from fastrl.rewards.judges.base import Judge
from fastrl.rewards.judges.group_reward import preference_reward
from fastrl.rollout.collector import Collector, Rollout
from fastrl.rollout.episode import Episode
from fastrl.rollout.outcomes import paid
from fastrl.types import Problem, Trajectory

Kind = TypeVar("Kind", bound=Collector)


def converted(collector: Collector, kind: type[Kind], **changes: Any) -> Kind:
    return kind(**{f.name: getattr(collector, f.name) for f in fields(Collector) if f.init} | changes)


@dataclass(frozen=True)
class Preferring(Collector):
    """Adds to each episode's reward its mean probability of beating the others of its group."""

    judge: Judge = field(kw_only=True)

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        trajectories, metrics = super().collect(problems, params, step, max_steps)
        played = {i: t for i, t in enumerate(trajectories) if "error" not in t.info}
        names = {name for problem in problems for name in problem.columns}
        arguments = {name: [problems[t.group].columns.get(name) for t in played.values()] for name in names}
        arguments["prompts"] = [t.info["prompt"] for t in played.values()]
        arguments["completions"] = [t.info["completion"] for t in played.values()]
        arguments["groups"] = [t.group for t in played.values()]
        for index, share in zip(played, preference_reward(self.judge)(**arguments), strict=True):
            trajectories[index] = with_preference(played[index], share)
        return Rollout(trajectories, metrics)


def with_preference(trajectory: Trajectory, share: float | None) -> Trajectory:
    """One that was never compared has no reward at all: its environment's 0 would read as a defeat."""
    trajectory = replace(trajectory, info={**trajectory.info, "preference": share})
    if share is None:
        return replace(trajectory, turns=[replace(turn, reward=None) for turn in trajectory.turns])
    return paid(trajectory, share)


@dataclass(frozen=True)
class FirstReplies(Collector):
    """An environment only opens the conversation, once for all the replies, and is never stepped."""

    def _play(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        openings = [self._opening(problem) for problem in problems]
        groups = self.engine.generate([opening.token_ids for opening in openings], params)
        trajectories = []
        for index, (opening, group) in enumerate(zip(openings, groups, strict=True)):
            about = {name: opening.info[name] for name in ("source", "prompt")}
            for reply in group:
                info = about | {"completion": [{"role": "assistant", "content": reply.text}]}
                trajectories.append(self._one_turn(reply, index, info))
        return trajectories

    def _opening(self, problem: Problem) -> Trajectory:
        assert self.make_env is not None
        episode = Episode(self.make_env, problem, 0, self._format)
        try:
            episode.record(episode.open())
            return episode.trajectory()
        except Exception as error:
            raise ValueError(f"opening {problem.source} raised {type(error).__name__}: {error}") from error
        finally:
            episode.close()
