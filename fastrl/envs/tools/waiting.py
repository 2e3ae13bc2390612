"""Waiting, for a limited time, on tools. All async ones share one event loop."""

import inspect
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from fastrl.envs.tools.tool import ToolError
from fastrl.user_code.calling import Caller

_caller = Caller()


def call_within(seconds: float, call: Callable[[], Any], *, threaded: bool = False) -> Any:
    """What `call` gives, awaited if need be. Past the limit, a coroutine is cancelled and a thread left."""
    deadline = time.monotonic() + seconds

    def finish(future: Future[Any]) -> Any:
        if not wait([future], None if math.isinf(seconds) else deadline - time.monotonic()).done:
            future.cancel()
            raise ToolError(f"timed out after {seconds:g} s")
        return future.result()

    result = finish(_caller.start(call, threaded=True)) if threaded else call()
    return finish(in_background(result)) if inspect.isawaitable(result) else result


def in_background(awaitable: Any) -> Future[Any]:
    return _caller.resume(awaitable)
