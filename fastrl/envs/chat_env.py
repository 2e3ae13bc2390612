"""An environment, and the conversation that a policy has with one."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
from collections.abc import Callable
from typing import Any

from fastrl.chat.messages import continued
from fastrl.envs.base import Context, Info, Observation, Outcome, Step, Transform
from fastrl.envs.calls import accepts, as_opening, as_step, awaited, parameters
from fastrl.types import Message, Problem


class Env:
    """A text environment. A subclass writes `reset` and `step`, plain or async, and draws from `self.random`.

    An observation is the next user message, a list of messages to append, or a `Context`.

    A reward is a finite number, or None for a turn that could not be scored. `info["success"]`, from 0 to 1,
    is what evaluation reports. `info["metrics"]` is a dict of numbers, whose last values join the run's
    metrics. A `reset` with a `problem` parameter is given the rows of the data, and a `demonstrate` with a
    `messages` parameter the conversation. Async methods share one event loop.
    """

    inline = False
    """True promises that it never waits or hangs, so it is stepped with no thread and no timeout."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "reset" in vars(cls):
            cls.reset = _seeding(cls.reset)  # type: ignore[method-assign]

    @functools.cached_property
    def random(self) -> random.Random:
        """This environment's own generator. `reset(seed)` seeds it, before its first line runs."""
        return random.Random()

    def reset(self, seed: int | None = None) -> tuple[Observation, Info]:
        """Start an episode: (observation, info)."""
        raise NotImplementedError(f"{type(self).__name__} has no reset(seed)")

    def step(self, action: str) -> Outcome | Step:
        """Take the policy's text: (observation, reward, terminated, truncated, info)."""
        raise NotImplementedError(f"{type(self).__name__} has no step(action)")

    def demonstrate(self) -> str:
        """What a scripted player would do now, for a supervised warm-up."""
        raise NotImplementedError(f"{type(self).__name__} has no demonstrate()")

    def close(self) -> None:
        """Release whatever the environment holds."""

    def append_transform(self, transform: Transform) -> ChatEnv:
        return ChatEnv(self).append_transform(transform)


def seed_generator(env: Any, seed: int | None) -> None:
    """Without a seed the stream goes on, as in Gym."""
    if seed is not None and isinstance(getattr(env, "random", None), random.Random):
        env.random.seed(operator.index(seed))


def _seeding(reset: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reset)
    def seeded(self: Env, *args: Any, **kwargs: Any) -> Any:
        if type(self).reset is seeded:  # super().reset(seed) must not rewind the stream
            seed_generator(self, args[0] if args else kwargs.get("seed"))
        return reset(self, *args, **kwargs)

    return seeded


class ChatEnv(Env):
    """Holds the conversation with `env`. Its observation is all that the policy should see now.

    `env` is any object with `reset` and `step`. Without one, a problem's prompt or a `Partner` opens the
    conversation, and the transforms do the rest.
    """

    def __init__(self, env: Any = None, system_prompt: str | None = None) -> None:
        self.env: Any = _Open() if env is None else env
        self.system_prompt = system_prompt
        self.transforms: list[Transform] = []
        if isinstance(env, ChatEnv):  # one conversation, not one inside another
            self.env, self.transforms = env.env, list(env.transforms)
            self.system_prompt = system_prompt or env.system_prompt
        _check_env(self.env)
        self.messages: list[Message] = []
        self.problem: Problem | None = None
        self.turn = 0  # actions so far
        self.env_name = type(self.env).__name__
        self._formatted: Context | None = None
        self._success: Info = {}
        self._row = Problem("")  # the problem that was given, or that the environment drew
        self._begun = 0  # where the first action is, if it continues a reply at the end of the opening
        self._running = False

    @classmethod
    def of(cls, env: Any) -> ChatEnv:
        return env if isinstance(env, ChatEnv) else cls(env)

    @property
    def tools(self) -> list[dict[str, Any]]:
        schemas = [schema for transform in self.transforms for schema in transform.tools]
        named = {schema.get("function", schema).get("name") for schema in schemas}
        schemas += [dict(s) for s in self._row.tools if s.get("function", s).get("name") not in named]
        return [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]

    @property
    def inline(self) -> bool:  # type: ignore[override]
        return all(getattr(part, "inline", False) for part in [self.env, *self.transforms])

    @property
    def takes_problems(self) -> bool:
        return accepts(self.env.reset, "problem")

    def append_transform(self, transform: Transform) -> ChatEnv:
        if not isinstance(transform, Transform):
            raise TypeError(f"expected an instance of fastrl.envs.Transform, not {transform!r:.80}")
        self.transforms.append(transform)
        return self

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> tuple[Observation, Info]:
        if problem is not None and not self.takes_problems:
            raise ValueError(
                f"{self.env_name} makes its own problems: its reset() has no `problem` parameter"
            )
        if seed is not None:
            self.random.seed(f"chat {seed}")  # not the stream that the environment draws from
        if not hasattr(self.env, "random"):
            with contextlib.suppress(AttributeError):  # it has slots, or is frozen
                self.env.random = random.Random()
        seed_generator(self.env, seed)
        arguments: dict[str, Any] = {} if problem is None else {"problem": problem}
        if set(parameters(self.env.reset)) - {"problem"}:  # a bare reset() has `self.random`
            arguments["seed"] = seed
        opening, info = as_opening(awaited(self.env.reset(**arguments)), f"{self.env_name}.reset")

        self.messages, self.problem, self.turn, self._formatted = [], problem, 0, None
        self._success = {"success": info["success"]} if "success" in info else {}
        self._observe(opening)
        row = problem or getattr(self.env, "problem", None)
        self._row = row if isinstance(row, Problem) else Problem("")
        if system_prompt := self._row.system or self.system_prompt:
            self._instruct(system_prompt)
        for transform in self.transforms:
            awaited(transform.on_reset(self))
        if not self.messages:
            raise ValueError(f"{self.env_name}.reset gave the policy nothing to reply to")
        last = self.messages[-1]
        self._begun = len(self.messages) * (last["role"] == "assistant" and not last.get("tool_calls"))
        self._running = True
        return self._context(), info

    def step(self, action: str) -> Outcome:
        if not self._running:
            raise RuntimeError(f"{self.env_name} has no episode in progress; call reset()")
        if not isinstance(action, str):
            raise TypeError(f"an action is the policy's text, not {action!r:.80}")
        self.messages.append({"role": "assistant", "content": str(action)})
        self.turn += 1
        step = self._answer(action)
        for transform in self.transforms:
            step = _hook(transform, "on_step", self, action, step)
        for transform in self.transforms if step.done else []:
            step = _hook(transform, "on_end", self, step)
        self._running = not step.done
        if self._formatted is not None and not step.observation:
            self._formatted = Context(self._formatted + action)
        self._observe(step.observation)
        # An episode that a transform ends keeps the environment's last verdict.
        return self._context(), step.reward, step.terminated, step.truncated, {**self._success, **step.info}

    def demonstrate(self) -> str:
        player = getattr(self.env, "demonstrate", None)
        if player is None:
            raise NotImplementedError(f"{self.env_name} has no demonstrate()")
        return awaited(player(messages=self.messages) if accepts(player, "messages") else player())

    def close(self) -> None:
        self._running = False
        with contextlib.ExitStack() as stack:  # all are closed, even if one raises
            for part in [self.env, *self.transforms]:
                if hasattr(part, "close"):
                    stack.callback(lambda close: awaited(close()), part.close)

    def _answer(self, action: str) -> Step:
        for transform in self.transforms:
            if (result := awaited(transform.intercept(self, action))) is not None:
                return as_step(result, f"{type(transform).__name__}.intercept")
        step = as_step(awaited(self.env.step(action)), f"{self.env_name}.step")
        if "success" in step.info:
            self._success = {"success": step.info["success"]}
        return step

    def _observe(self, observation: Observation) -> None:
        if isinstance(observation, str):
            self._formatted = Context(observation)
            self.messages.append({"role": "user", "content": str(observation)})
        elif observation:
            self._refuse_if_formatted("messages")
            self.messages += observation

    def _instruct(self, text: str) -> None:
        self._refuse_if_formatted("a system prompt")
        if self.messages and self.messages[0]["role"] == "system":  # most templates allow only one
            text += "\n\n" + self.messages.pop(0)["content"]
        self.messages.insert(0, {"role": "system", "content": text})

    def _context(self) -> Observation:
        rewriters = [t for t in self.transforms if type(t).rewrite is not Transform.rewrite]
        if self._formatted is not None:
            if rewriters or self.tools:
                self._refuse_if_formatted(type(rewriters[0]).__name__ if rewriters else "tools")
            return self._formatted
        messages = [dict(message) for message in self.messages]
        if 0 < (first := self._begun) < len(messages):
            messages[first - 1 : first + 1] = [continued(messages[first - 1], messages[first]["content"])]
        for transform in rewriters:
            messages = awaited(transform.rewrite(messages))
            if not isinstance(messages, list) or not messages:
                raise TypeError(
                    f"{type(transform).__name__}.rewrite must return messages, not {messages!r:.80}"
                )
        return messages

    def _refuse_if_formatted(self, what: str) -> None:
        if self._formatted is not None:
            raise ValueError(f"{self.env_name} formats its own context, so {what} cannot be added to it")


class _Open(Env):
    """Says nothing but the problem's prompt, pays nothing and never ends."""

    inline = True

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> tuple[Observation, Info]:
        return problem.prompt if problem else [], {}

    def step(self, action: str) -> Step:
        return Step([])


def _hook(transform: Transform, name: str, *arguments: Any) -> Step:
    return as_step(awaited(getattr(transform, name)(*arguments)), f"{type(transform).__name__}.{name}")


def _check_env(env: Any) -> None:
    if isinstance(env, type):
        raise TypeError(f"{env.__name__} is a class; an environment is an instance of it")
    if missing := [name for name in ("reset", "step") if not callable(getattr(env, name, None))]:
        raise TypeError(f"{env!r:.80} is not an environment: it has no {' or '.join(missing)} method")
