"""Samples a group of episodes for each problem, and scores them."""

import functools
import operator
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastrl.chat import ChatFormat, Tools
from fastrl.engine import Engine, SamplingParams
from fastrl.envs import make
from fastrl.envs.base import check_count
from fastrl.ops import checks as check
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.arena import Arena, Limits
from fastrl.rollout.demonstrations import recited
from fastrl.rollout.episode import Episode, MakeEnv, runs_inline
from fastrl.rollout.outcomes import env_metrics, means, scored
from fastrl.types import Problem, Trajectory, Turn

Player = Callable[[Sequence[Problem], SamplingParams], list[Trajectory]]  # `n` episodes of each problem


class Rollout(NamedTuple):
    trajectories: list[Trajectory]
    metrics: dict[str, float]  # from the reward functions and the environments


@dataclass(frozen=True)
class Collector:
    """Without `make_env` or `player`, an episode is one reply to the problem's prompt."""

    engine: Engine
    scorer: Scorer | None = None  # its reward is added to an episode's last turn
    chat: bool = True  # whether a string prompt becomes a user message, where the model has a chat template
    system_prompt: str | None = None  # for problems; a ChatEnv has its own
    make_env: MakeEnv | None = None
    limits: Limits = field(default_factory=Limits)
    player: Player | None = None  # plays whole episodes itself, as an agent does
    _warned: set[str] = field(default_factory=set, init=False, repr=False)

    @property
    def has_turns(self) -> bool:
        """Whether an environment or an agent decides what the policy is asked."""
        return bool(self.make_env or self.player)

    def encode(self, problem: Problem) -> list[int]:
        try:
            if self.engine.tokenizer is None:
                return self.engine.encode(problem.prompt)
            system = problem.system or self.system_prompt
            return self.engine.encode(self._format.problem_ids(problem.prompt, system, problem.tools))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem.source or 'a problem'}: {error}") from None

    def recite(self, problem: Problem, answer: str, group: int = 0) -> Trajectory:
        """Returns the trajectory that a rollout of this problem would have if the policy gave this answer."""
        context = self._format.problem(problem.prompt, problem.system or self.system_prompt, problem.tools)
        return recited([(context, problem.tools, answer)], self._format, group)

    def first_replies(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        """Samples unscored replies to each problem. An environment only opens the conversation, once."""
        openings = [self._opening(problem) for problem in problems]
        groups = self.engine.generate([ids for ids, _, _ in openings], params)
        trajectories = []
        for index, ((ids, tools, about), group) in enumerate(zip(openings, groups, strict=True)):
            prompt = self.engine.tokenizer.decode(ids) if self.engine.tokenizer else None
            for reply in group:
                text, drawn = reply.text, reply.token_ids
                text = text if prompt is None else self._format.said(text, drawn, prompt, tools, params.stop)
                info = about | {
                    "completion": [{"role": "assistant", "content": text}] if self.make_env else text
                }
                turn = Turn(len(ids), len(ids) + len(drawn), None, self.engine.version)
                ended = reply.finish_reason == "stop"
                routing = () if reply.routing is None else (reply.routing,)
                trajectories.append(
                    Trajectory(ids + drawn, [turn], reply.logprobs, index, ended, info, routing=routing)
                )
        return trajectories

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        """Returns `params.n` trajectories for each problem, in order. Reward functions can see the step."""
        if self.engine.tokenizer and not params.ignore_eos:
            ends = [token for token in self._format.stop_ids if token < self.engine.vocab]
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *ends))
        trajectories = (self._play if self.has_turns else self.first_replies)(problems, params)
        metrics = env_metrics(trajectories) if self.has_turns else {}
        if self.scorer:
            start = time.perf_counter()
            trajectories, logged = scored(trajectories, problems, self.scorer, step, max_steps)
            metrics |= logged | {"scoring_seconds": time.perf_counter() - start}
        return Rollout(trajectories, metrics)

    def joined(self, parts: Sequence[Rollout]) -> Rollout:
        """Joins the parts in which a batch was collected, whose groups are numbered as in the whole."""
        trajectories = sorted((t for part in parts for t in part.trajectories), key=lambda t: t.group)
        columns: dict[str, list[float | None]] = defaultdict(list)
        for part in parts:  # of what a reward function logs, only each part's mean is known
            for name, value in part.metrics.items():
                columns[name] += [value] * len(part.trajectories)
        rewards: dict[str, list[float | None]] = defaultdict(list)
        for trajectory in trajectories:
            for name, value in trajectory.info.get("rewards", {}).items():
                rewards[f"rewards/{name}"].append(value)
        counted = env_metrics(trajectories) if self.has_turns else {}
        return Rollout(trajectories, means(columns | rewards) | counted)

    def _opening(self, problem: Problem) -> tuple[list[int], Tools, dict[str, Any]]:
        """Returns the first prompt's ids, the tools that it offers, and what the episode log says of it."""
        if not self.make_env:
            about = {
                "source": problem.source,
                "prompt": problem.prompt,
                "answer": problem.columns.get("answer"),
            }
            return self.encode(problem), problem.tools, about
        episode = Episode(self.make_env, problem, 0, self._format)
        try:
            episode.record(episode.open())
            opening, tools = episode.trajectory(), episode.env.tools if episode.env else ()
            return opening.token_ids, tools, {name: opening.info[name] for name in ("source", "prompt")}
        except Exception as error:
            raise ValueError(f"opening {problem.source} raised {type(error).__name__}: {error}") from error
        finally:
            episode.close()

    def _play(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        trajectories = (self.player or self._in_arena)(problems, params)
        for error in (t.info["error"] for t in trajectories if "error" in t.info):
            if (kind := error.partition(":")[0]) not in self._warned:
                self._warned.add(kind)
                warnings.warn(f"fastrl: an episode was lost to {error}", RuntimeWarning, stacklevel=3)
        return trajectories

    def _in_arena(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        assert self.make_env is not None
        episodes = [
            Episode(self.make_env, problem, index, self._format)
            for index, problem in enumerate(problems)
            for _ in range(params.n)
        ]
        Arena(self.engine, params, self.limits, self._inline).play(episodes)
        return [episode.trajectory() for episode in episodes]

    @functools.cached_property
    def _inline(self) -> bool:
        assert self.make_env is not None
        return runs_inline(self.make_env, self.limits.timeout)

    @functools.cached_property
    def _format(self) -> ChatFormat:
        if self.engine.tokenizer is None:
            raise ValueError("environments speak text, and this engine has no tokenizer")
        return ChatFormat.of(self.engine.tokenizer, self.chat)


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
    """Plays `params.n` episodes for each seed. `env` is a name, or makes a new environment each call."""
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
        .collect(problems, engine.checked(params))
        .trajectories
    )
