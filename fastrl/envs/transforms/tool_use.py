"""Tool calls as turns of a conversation."""

import functools
import os
import threading
from typing import Any

from fastrl.envs.base import Step, Transform, check_count
from fastrl.envs.calls import as_reward
from fastrl.envs.chat_env import ChatEnv
from fastrl.user_code.outages import Outage

_RESOLVING = threading.Lock()
_UNSET: Any = object()
_DEFAULTS = {"max_calls": 10, "timeout": 10.0, "reward": 0.0}


class Tools(Transform):
    """A turn with calls in it gets their results and `reward`, and the environment does not see it.

    A tool is a typed function, a tool set or a name. Once `max_calls` calls are made, turns go to the
    environment whatever they hold. `timeout` is in seconds, for one call. Several act as one, and a
    setting is the last that any of them was given: by default 10 calls, 10 seconds and no reward.
    """

    def __init__(
        self, *tools: Any, max_calls: int = _UNSET, timeout: float | None = _UNSET, reward: float = _UNSET
    ) -> None:
        from fastrl.envs.tools import Toolbox  # on use, for it brings in pydantic

        if not tools:
            raise ValueError("Tools needs at least one tool")
        settings = {"max_calls": max_calls, "timeout": timeout, "reward": reward}
        self._given = {name: value for name, value in settings.items() if value is not _UNSET}
        self._settle([self])
        self._chosen = [one for tool in tools for one in _resolved(tool)]
        self._toolbox, self._fresh = Toolbox(self._chosen, self.timeout), True
        self.tools, self.inline = self._toolbox.schemas, self._toolbox.inline
        self._calls = self._errors = 0

    def _settle(self, peers: list["Tools"]) -> None:
        settings = _DEFAULTS | {name: value for peer in peers for name, value in peer._given.items()}
        self.max_calls = check_count("max_calls", settings["max_calls"])
        self.timeout, self.reward = settings["timeout"], as_reward(settings["reward"], "Tools")

    def on_reset(self, chat: ChatEnv) -> None:
        from fastrl.envs.tools import Toolbox

        peers = [transform for transform in chat.transforms if isinstance(transform, Tools)]
        self._in_charge = self is peers[-1]  # of all tools, since one turn may call any of them
        # No episode may find the last one's page or files.
        if self._in_charge and (len(peers) > 1 or not self._fresh):
            self._toolbox.close()
            self._settle(peers)
            chosen = {id(tool): tool for peer in peers for tool in peer._chosen}
            self._toolbox = Toolbox(chosen.values(), self.timeout)
        self._fresh = False
        self._calls = self._errors = 0

    def intercept(self, chat: ChatEnv, action: str) -> Step | None:
        if not self._in_charge or self._calls >= self.max_calls:
            return None
        # A call that was only thought of is none, also where the token limit left the block open.
        said = action.rpartition("</think>")[2]
        results = self._toolbox.run("" if said.lstrip().startswith("<think>") else said)
        for result in results:
            if result.outage:
                raise Outage(f"tool {result.name}: {result.content.removeprefix('Error: ')}")
        self._calls += len(results)
        self._errors += sum(not result.ok for result in results)
        messages = [{"role": "tool", "name": result.name, "content": result.content} for result in results]
        return Step(messages, self.reward) if results else None

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        return step.plus(tool_calls=self._calls, tool_errors=self._errors)

    def close(self) -> None:
        self._fresh = False
        self._toolbox.close()


def _resolved(tool: Any) -> list[Any]:
    if not isinstance(tool, str):
        return [tool]
    with _RESOLVING:
        return _named(tool, os.getcwd())


@functools.cache
def _named(name: str, folder: str) -> list[Any]:
    """Once, so that all episodes share a browser or an index. `folder` is only a key, for relative paths."""
    from fastrl.envs.tools import by_name

    return by_name(name)
