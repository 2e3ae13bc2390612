"""Samples a group of episodes for each problem, and scores them."""

import functools
import operator
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.envs import make
from fastrl.envs.base import check_count
from fastrl.ops import _checks as check
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.arena import Arena, Limits
from fastrl.rollout.chat_format import ChatFormat
from fastrl.rollout.episode import Episode, MakeEnv, runs_inline
from fastrl.rollout.outcomes import env_metrics, means, scored
from fastrl.types import Problem, Prompt, Trajectory, Turn


class Rollout(NamedTuple):
    trajectories: list[Trajectory]
    metrics: dict[str, float]  # from the reward functions and the environments


@dataclass(frozen=True)
class Collector:
    """Without `make_env`, an episode is one reply to the problem's prompt."""

    engine: Engine
    scorer: Scorer | None = None  # its reward is added to an episode's last turn
    chat: bool = True  # whether a string prompt becomes a user message, where the model has a chat template
    system_prompt: str | None = None  # for problems; a ChatEnv has its own
    make_env: MakeEnv | None = None
    limits: Limits = field(default_factory=Limits)
    _warned: set[str] = field(default_factory=set, init=False, repr=False)

    def encode(self, problem: Problem) -> list[int]:
        try:
            return self.engine.encode(self._prompt(problem.prompt))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem.source or 'a problem'}: {error}") from None

    def _prompt(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str):
            if not (self.chat and getattr(self.engine.tokenizer, "chat_template", None)):
                return f"{self.system_prompt}\n\n{prompt}" if self.system_prompt else prompt
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt and prompt and prompt[0].get("role") != "system":
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        """`params.n` trajectories for each problem, in order. Reward functions can see the step counts."""
        trajectories = self._play(problems, params) if self.make_env else self._reply(problems, params)
        metrics = env_metrics(trajectories) if self.make_env else {}
        if self.scorer:
            start = time.perf_counter()
            trajectories, logged = scored(trajectories, problems, self.scorer, step, max_steps)
            metrics |= logged | {"scoring_seconds": time.perf_counter() - start}
        return Rollout(trajectories, metrics)

    def joined(self, parts: Sequence[Rollout]) -> Rollout:
        """The rollout of a batch that was collected in parts, whose groups are numbered as in the whole."""
        trajectories = sorted((t for part in parts for t in part.trajectories), key=lambda t: t.group)
        columns: dict[str, list[float | None]] = defaultdict(list)
        for part in parts:  # of what a reward function logs, only each part's mean is known
            for name, value in part.metrics.items():
                columns[name] += [value] * len(part.trajectories)
        rewards: dict[str, list[float | None]] = defaultdict(list)
        for trajectory in trajectories:
            for name, value in trajectory.info.get("rewards", {}).items():
                rewards[f"rewards/{name}"].append(value)
        counted = env_metrics(trajectories) if self.make_env else {}
        return Rollout(trajectories, means(columns | rewards) | counted)

    def _reply(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        groups = self.engine.generate([self.encode(problem) for problem in problems], params)
        trajectories = []
        for index, (problem, group) in enumerate(zip(problems, groups, strict=True)):
            about = {
                "source": problem.source,
                "prompt": problem.prompt,
                "answer": problem.columns.get("answer"),
            }
            trajectories += [
                self._one_turn(reply, index, about | {"completion": reply.text}) for reply in group
            ]
        return trajectories

    def _one_turn(self, reply: Completion, group: int, info: Mapping[str, Any]) -> Trajectory:
        tokens = reply.prompt_token_ids + reply.token_ids
        turn = Turn(len(reply.prompt_token_ids), len(tokens), None, self.engine.version)
        return Trajectory(tokens, [turn], reply.logprobs, group, reply.finish_reason == "stop", info)

    def _play(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        assert self.make_env is not None
        episodes = [
            Episode(self.make_env, problem, index, self._format)
            for index, problem in enumerate(problems)
            for _ in range(params.n)
        ]
        if not params.ignore_eos:  # a base model's config does not name the token that its template ends with
            ends = [token for token in self._format.end_of_turn if token < self.engine._vocab]
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *ends))
        Arena(self.engine, params, self.limits, self._inline).play(episodes)
        trajectories = [episode.trajectory() for episode in episodes]
        for error in (t.info["error"] for t in trajectories if "error" in t.info):
            if (kind := error.partition(":")[0]) not in self._warned:
                self._warned.add(kind)
                warnings.warn(f"fastrl: an episode was lost to {error}", RuntimeWarning, stacklevel=3)
        return trajectories

    @functools.cached_property
    def _inline(self) -> bool:
        assert self.make_env is not None
        return runs_inline(self.make_env, self.limits.timeout)

    @functools.cached_property
    def _format(self) -> ChatFormat:
        if self.engine.tokenizer is None:
            raise ValueError("environments speak text, and this engine has no tokenizer")
        return ChatFormat(self.engine.tokenizer, self.chat)


def collect(
    engine: Engine,
    env: MakeEnv | str,
    seeds: Iterable[int],
    params: SamplingParams | None = None,
    *,
    max_turns: int = Limits.max_turns,
    timeout: float = Limits.timeout,
    workers: int = Limits.workers,
) -> list[Trajectory]:
    """A group of `params.n` episodes for each seed. `env` is a name, or makes a new environment each call."""
    if not callable(env) and not isinstance(env, str):
        raise TypeError("env must be a name, a class or a function: each episode needs a new environment")
    limits = Limits(
        check_count("max_turns", max_turns),
        check.number("timeout", timeout, 1e-3, 1e6),
        check_count("workers", workers),
    )
    make_env = functools.partial(make, env) if isinstance(env, str) else env
    problems = [Problem("", source=f"seed {seed}", seed=seed) for seed in map(operator.index, seeds)]
    return (
        Collector(engine, make_env=make_env, limits=limits)
        .collect(problems, engine._checked(params))
        .trajectories
    )
