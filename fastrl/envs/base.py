"""What passes between an environment and its transforms, and what a transform is."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastrl.types import Message

if TYPE_CHECKING:
    from fastrl.envs.chat_env import ChatEnv

HELD_OUT_SEEDS = 1 << 20  # a trainer evaluates on the seeds below this, and trains on the others

Info = dict[str, Any]
Observation = str | list[Message]
Outcome = tuple[Observation, float | None, bool, bool, Info]


class Context(str):
    """An observation that is the whole context, formatted already: no chat template is applied to it.

    Such an environment takes rewards and a turn limit, but no system prompt, tools, partner or rewriter.
    """


class Step(NamedTuple):
    """The outcome of a turn."""

    observation: Observation
    reward: float | None = 0.0  # None: unscored
    terminated: bool = False
    truncated: bool = False
    info: Mapping[str, Any] = {}

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def plus(self, reward: float = 0.0, **metrics: float) -> Step:
        """With more reward, and more entries in `info["metrics"]`. An unscored turn stays unscored."""
        info = {**self.info, "metrics": {**self.info.get("metrics", {}), **metrics}} if metrics else self.info
        return self._replace(reward=None if self.reward is None else self.reward + reward, info=info)


class Transform:
    """Behaviour to add to any environment. Override any of the hooks, with plain or async methods.

    Each hook runs for all transforms, in the order they were appended, before the next hook does. In
    `step.observation` they get a list of messages or a `Context`; `chat.messages` ends with the action.
    """

    inline = False  # as in `Env`
    tools: Sequence[dict[str, Any]] = ()  # schemas to show to the policy

    def on_reset(self, chat: ChatEnv) -> Awaitable[None] | None:
        """A new episode has begun. Its opening is in `chat.messages`, which this may change."""
        return None

    def intercept(self, chat: ChatEnv, action: str) -> Step | None:
        """A `Step` answers this turn, and the environment never sees it."""
        return None

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        """Change the outcome of a turn, whoever answered it."""
        return step

    def on_end(self, chat: ChatEnv, step: Step) -> Step:
        """Change the outcome of the last turn, whoever ended the episode."""
        return step

    def rewrite(self, messages: list[Message]) -> list[Message]:
        """What the policy sees of the conversation. The messages are copies."""
        return messages

    def close(self) -> None:
        """Release whatever the transform holds."""


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least or (most and value > most):
        span = f"from {least} to {most}" if most else f"of at least {least}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")
    return value


def check_chance(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # the text "false" would count as true
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)
