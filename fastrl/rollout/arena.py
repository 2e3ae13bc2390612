"""Plays many episodes at once: the engine decodes some while the environments of others work."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.envs import Step
from fastrl.rollout.episode import Episode
from fastrl.rollout.workers import CALLER, Workers
from fastrl.user_code.calling import Call, Outcome, attempt, linger
from fastrl.user_code.outages import strictly

CLOSING_SECONDS = 2.0  # waited for the environments to close


@dataclass(frozen=True)
class Limits:
    max_turns: int = 50
    timeout: float = 60.0  # seconds for one reset or step
    workers: int = 64  # resets and steps at once


def from_episode(params: SamplingParams, first: int) -> SamplingParams:
    """With these, the episodes of a batch from number `first` on can be played apart, to the same result."""
    return params if params.seed is None else replace(params, seed=params.seed + (first << 192))


class Arena:
    """There is no barrier: an episode's next turn is submitted as soon as its environment has answered.

    Between turns its keys and values wait in the engine's prefix cache, which may evict them under pressure.
    """

    def __init__(self, engine: Engine, params: SamplingParams, limits: Limits, inline: bool) -> None:
        self._engine, self._params, self._limits, self._inline = engine, params, limits, inline
        self._room = engine.longest_prompt(params.max_tokens)
        self._workers = Workers[Episode](limits.workers, limits.timeout)
        self._answered: deque[tuple[Episode, Outcome]] = deque()
        self._speaking: dict[int, Episode] = {}  # by request
        self._unfinished: dict[Episode, int] = {}  # with its number
        self._closing: list[Call] = []

    def play(self, episodes: Sequence[Episode]) -> None:
        self._unfinished = {episode: number for number, episode in enumerate(episodes)}
        try:
            for episode in episodes:
                self._call(episode, episode.open)
            while self._unfinished:
                self._answered += self._workers.finished(wait=not (self._speaking or self._answered))
                while self._answered:
                    self._advance(*self._answered.popleft())
                for request, (completion,) in self._engine.step().items():
                    self._act(self._speaking.pop(request), completion)
        finally:
            self._engine.cancel(*self._speaking)
            self._workers.abandon()
            for episode in list(self._unfinished):
                self._finish(episode)
            linger(self._closing, CLOSING_SECONDS)

    def _call(self, episode: Episode, call: Callable[[], Step]) -> None:
        call = functools.partial(strictly, call)  # an environment may show a tool's outage to the model
        if self._inline and not episode.may_wait:
            self._answered.append((episode, attempt(call)))
        else:
            self._workers.start(episode, call, _name(episode))

    def _advance(self, episode: Episode, outcome: Outcome) -> None:
        goes_on, error = outcome if outcome.error else attempt(lambda: self._record(episode, outcome.value))
        if error:
            episode.fail(error)
        if not goes_on:
            return self._finish(episode)
        # A stream of its own for each turn of each episode, whatever order they arrive in.
        seed = from_episode(self._params, self._unfinished[episode]).seed
        if seed is not None:
            seed += len(episode.transcript.turns) << 160
        request = self._engine.submit(episode.transcript.context, replace(self._params, n=1, seed=seed))
        self._speaking[request] = episode

    def _record(self, episode: Episode, step: Step) -> bool:
        """Tells whether the policy gets another turn."""
        episode.record(step)
        goes_on = not step.done and len(episode.transcript.turns) < self._limits.max_turns
        if not step.terminated and len(episode.transcript.context) > self._room:
            if goes_on:
                episode.overflow(self._room)
            episode.transcript.cut(self._room)
            return False
        return goes_on

    def _act(self, episode: Episode, completion: Completion) -> None:
        action = episode.act(completion, self._params.stop, self._engine.version)
        self._call(episode, functools.partial(episode.step, action))

    def _finish(self, episode: Episode) -> None:
        del self._unfinished[episode]
        if self._inline and not episode.may_wait:
            episode.close()
        else:
            self._closing.append(CALLER.start(_name(episode), episode.close, seconds=self._limits.timeout))


def _name(episode: Episode) -> str:
    env = f"environment {episode.env.env_name}" if episode.env else "a new environment"
    return f"{env} ({episode.problem.source})" if episode.problem.source else env
