"""An environment that lives in the worker process, with its transforms and tools."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from fastrl.envs.base import Context, Info, Observation, Outcome
from fastrl.envs.chat_env import ChatEnv
from fastrl.types import Problem
from fastrl.user_code.calling import Caller, take_limit
from fastrl.user_code.outages import strictly
from fastrl.user_code.worker import InWorker, Restarted, Worker

_CALLER = Caller("fastrl-env", always_interrupt=True)
_KEYS = itertools.count()
_living: dict[int, ChatEnv] = {}  # in the worker


class EnvInWorker(ChatEnv):
    """Stands in for what `make_env` makes there. Each call has the time limit of the thread that makes it.

    If the worker is killed for another episode, a new environment is taken through the same calls.
    """

    inline = False
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    takes_problems = False

    def __init__(self, worker: Worker, make_env: Callable[[], ChatEnv]) -> None:
        self._worker, self._key, self.messages = worker, next(_KEYS), []
        self._history: list[tuple[tuple[Any, ...], Any]] = []  # each call, and what it returned
        (self.env_name, self.takes_problems), _ = self._call(_make, make_env)

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> tuple[Observation, Info]:
        observation, info = self._turn("reset", seed, problem)
        return observation, info

    def step(self, action: str) -> Outcome:
        observation, reward, terminated, truncated, info = self._turn("step", action)
        return observation, reward, terminated, truncated, info

    def demonstrate(self) -> str:
        return str(self._call(_demonstrate)[0])

    def close(self) -> None:
        with contextlib.suppress(Restarted):
            self._send(_close)

    def _turn(self, method: str, *arguments: Any) -> list[Any]:
        (observation, self.messages, self.tools, *rest), info = self._call(_turn, method, *arguments)
        return [Context(observation) if isinstance(observation, str) else observation, *rest, info]

    def _call(self, *call: Any) -> tuple[Any, Info]:
        to_repeat: list[tuple[tuple[Any, ...], Any]] = []
        while True:
            try:
                if any(self._send(*earlier)[0] != result for earlier, result in to_repeat):
                    raise RuntimeError(
                        f"the worker process was killed, and a new {self.env_name} did not repeat the episode"
                    )
                result, info = self._send(*call)
            except Restarted:
                to_repeat = self._history
            else:
                self._history.append((call, result))
                return result, info

    def _send(self, function: Callable[..., Any], *arguments: Any) -> Any:
        what, seconds = take_limit()
        there = InWorker(self._worker, function, self._key)
        return _CALLER.start(what, there, arguments, seconds=seconds).wait().result()


# These run in the worker. They return what a repetition must match, and an info, which may hold timings.


def _make(key: int, make_env: Callable[[], ChatEnv]) -> tuple[Any, Info]:
    env = _living[key] = make_env()
    return (env.env_name, env.takes_problems), {}


def _turn(key: int, method: str, *arguments: Any) -> tuple[Any, Info]:
    env = _found(key)
    observation, *rest, info = strictly(lambda: getattr(env, method)(*arguments))
    read = {name: info[name] for name in ("success", "metrics") if name in info}
    return (observation, env.messages, env.tools, *rest), read


def _demonstrate(key: int) -> tuple[Any, Info]:
    return _found(key).demonstrate(), {}


def _close(key: int) -> None:
    if env := _living.pop(key, None):
        env.close()


def _found(key: int) -> ChatEnv:
    if key not in _living:
        raise Restarted("the environment was in a worker process that has died")
    return _living[key]
