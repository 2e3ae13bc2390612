"""The tools of one episode: generated text goes in, observations come out."""

import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import pydantic
import pydantic_core

from fastrl.envs.tools.calls import FORMAT, Call, Malformed, parse_calls
from fastrl.envs.tools.tool import Tool, ToolError, ToolSet, tool
from fastrl.envs.tools.waiting import call_within

ToolLike = Callable[..., Any] | Tool | ToolSet


@dataclass(frozen=True)
class ToolResult:
    name: str  # empty for a malformed call
    content: str
    ok: bool


class Toolbox:
    """Runs the calls in a text, each for at most `timeout` seconds, keeping `max_output` characters."""

    def __init__(
        self, tools: Iterable[ToolLike], timeout: float | None = 10.0, max_output: int = 2000
    ) -> None:
        if (timeout is not None and not timeout > 0) or max_output < 1:
            raise ValueError(f"timeout and max_output must be positive, not {timeout} and {max_output}")
        self._timeout = timeout or math.inf
        self._max_output = max_output
        self._tools: dict[str, Tool] = {}
        with ExitStack() as stack:
            for item in tools:
                for one in _tools_of(item, stack):
                    if one.name in self._tools:
                        raise ValueError(f"two tools are named {one.name!r}")
                    self._tools[one.name] = one
            self._stack = stack.pop_all()

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [one.schema for one in self._tools.values()]

    @property
    def inline(self) -> bool:
        """Whether `run` always returns at once."""
        return all(one.inline for one in self._tools.values())

    def run(self, text: str) -> list[ToolResult]:
        """A result for each call in the text, in order. What goes wrong is a result too."""
        return [self._answer(call) for call in parse_calls(text)]

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, call: Call | Malformed) -> ToolResult:
        try:
            content, ok = _as_text(self._call(call)), True
        except ToolError as error:
            content, ok = f"Error: {error}", False
        except (Exception, SystemExit) as error:
            content, ok = f"Error: {type(error).__name__}: {error}", False
        if len(content) > self._max_output:
            content = f"{content[: self._max_output]}\n[cut off]"
        return ToolResult(
            _encodable(call.name[:128]) if isinstance(call, Call) else "", _encodable(content), ok
        )

    def _call(self, call: Call | Malformed) -> Any:
        if isinstance(call, Malformed):
            raise ToolError(f"malformed tool call: {call.reason}. Write {FORMAT}")
        if not (chosen := self._tools.get(call.name)):
            raise ToolError(
                f"there is no tool {call.name[:60]!r}. Tools: {', '.join(self._tools) or 'none'}."
            )
        arguments = chosen.validate(call.arguments)
        seconds = chosen.timeout or self._timeout
        threaded = not (chosen.inline or math.isinf(seconds) or inspect.iscoroutinefunction(chosen.function))
        return call_within(seconds, lambda: chosen.function(**arguments), threaded=threaded)


def _tools_of(item: Any, stack: ExitStack) -> list[Tool]:
    if isinstance(item, Tool):
        return [item]
    if isinstance(item, list | tuple):
        return [one for part in item for one in _tools_of(part, stack)]
    if hasattr(item, "episode") and not inspect.isclass(item):
        return stack.enter_context(item.episode())
    return [tool(item)]


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | tuple | pydantic.BaseModel):
        return pydantic_core.to_json(value, fallback=str).decode()
    return str(value)


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
