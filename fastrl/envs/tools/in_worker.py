"""Tools whose functions run in the worker process, where their arguments are checked too."""

import functools
import inspect
from collections.abc import Awaitable
from typing import Any

from fastrl.envs.tools.tool import Tool, tool
from fastrl.envs.tools.toolbox import as_text
from fastrl.user_code.calling import attempt
from fastrl.user_code.worker import InWorker, worker_of
from fastrl.user_code.worker_child import loaded


def tools_in_worker(spec: str) -> list[Tool]:
    """Stand-ins for the tools that `spec` names, or none if no worker holds them."""
    if (worker := worker_of(spec)) is None:
        return []
    described, error = attempt(InWorker(worker, _describe, spec))
    if error is not None:
        raise ValueError(f"tool {spec!r}: {error}") from error
    return [
        Tool(name, description, parameters, InWorker(worker, _run, spec, index), timeout=timeout)
        for index, (name, description, parameters, timeout) in enumerate(described)
    ]


@functools.cache
def _tools(spec: str) -> list[Tool]:
    found = loaded(spec)
    return [tool(function) for function in (found if isinstance(found, list | tuple) else [found])]


def _describe(spec: str) -> list[tuple[str, str, dict[str, Any], float | None]]:
    return [(one.name, one.description, one.parameters, one.timeout) for one in _tools(spec)]


def _run(spec: str, index: int, /, **arguments: Any) -> str | Awaitable[str]:
    chosen = _tools(spec)[index]
    result = chosen.function(**chosen.validate(arguments))
    return _awaited_text(result) if inspect.isawaitable(result) else as_text(result)


async def _awaited_text(result: Awaitable[Any]) -> str:
    return as_text(await result)
