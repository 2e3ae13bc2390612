"""Waiting, for a limited time, on tools. All async ones share one event loop."""

from collections.abc import Callable
from typing import Any

from fastrl.user_code.calling import Caller

caller = Caller("fastrl-tool")


def call_within(seconds: float, call: Callable[[], Any]) -> Any:
    """What a coroutine of fastrl's own comes to. Past the limit it is cancelled, and this raises TimedOut."""
    return caller.start("a tool's connection", call, seconds=seconds, inline=True).wait().result()


def in_background(call: Callable[[], Any]) -> None:
    caller.start("a tool's cleanup", call, inline=True)
