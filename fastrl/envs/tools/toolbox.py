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
from fastrl.envs.tools.waiting import caller
from fastrl.user_code.calling import Outcome, TimedOut, attempt
from fastrl.user_code.outages import Outage, as_outage, report, retrying

PROBE_SECONDS = 10.0

ToolLike = Callable[..., Any] | Tool | ToolSet


@dataclass(frozen=True)
class ToolResult:
    """What a call gave. With `outage`, a service was down, and the episode is not to be learnt from."""

    name: str  # empty for a malformed call
    content: str
    ok: bool
    outage: bool = False  # a service behind the tool was down, so the model is not to learn from this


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
        value, error = self._call(call)
        content, error = attempt(lambda: as_text(value)) if error is None else ("", error)
        if error is not None:
            worded = isinstance(error, ToolError | TimedOut | Outage)
            content = f"Error: {error}" if worded else f"Error: {type(error).__name__}: {error}"
        name = _encodable(call.name[:128]) if isinstance(call, Call) else ""
        if outage := _outage(error):
            report(Outage(f"tool {name}: {outage}"))
        if len(content) > self._max_output:
            content = f"{content[: self._max_output]}\n[cut off]"
        return ToolResult(name, _encodable(content), error is None, outage is not None)

    def _call(self, call: Call | Malformed) -> Outcome:
        if isinstance(call, Malformed):
            return Outcome(error=ToolError(f"malformed tool call: {call.reason}. Write {FORMAT}"))
        if not (chosen := self._tools.get(call.name)):
            known = ", ".join(self._tools) or "none"
            return Outcome(error=ToolError(f"there is no tool {call.name[:60]!r}. Tools: {known}."))
        arguments, error = attempt(lambda: chosen.validate(call.arguments))
        if error is not None:
            return Outcome(error=error)
        what, seconds = f"tool {chosen.name}", chosen.timeout or self._timeout

        def once() -> Outcome:
            call = caller.start(what, chosen.function, (), arguments, seconds=seconds, inline=chosen.inline)
            probe = chosen.probe if isinstance((outcome := call.wait()).error, TimedOut) else None
            if probe and caller.start(what, probe, seconds=PROBE_SECONDS).wait().error:
                return Outcome(error=Outage(f"{outcome.error}, and the service does not answer", math.inf))
            return outcome

        return once() if chosen.inline else retrying(once, recognise=_outage)


def _outage(error: BaseException | None) -> Outage | None:
    """A `ToolError` is meant for the model, whatever caused it."""
    return None if isinstance(error, ToolError) else as_outage(error)


def _tools_of(item: Any, stack: ExitStack) -> list[Tool]:
    if isinstance(item, Tool):
        return [item]
    if isinstance(item, list | tuple):
        return [one for part in item for one in _tools_of(part, stack)]
    if hasattr(item, "episode") and not inspect.isclass(item):
        return stack.enter_context(item.episode())
    return [tool(item)]


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | tuple | pydantic.BaseModel):
        return pydantic_core.to_json(value, fallback=str).decode()
    return str(value)


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
