"""Runs calls into environments beside the engine, and gives up on those that hang."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fastrl.user_code.calling import Call, Caller, Outcome, TimedOut, finished

__all__ = ["CALLER", "Outcome", "Workers", "within"]

Key = TypeVar("Key")

CALLER = Caller("fastrl-env", always_interrupt=True)


class Workers(Generic[Key]):
    """At most `limit` calls run at once, each on a thread. A call's time counts from when it starts."""

    def __init__(self, limit: int, timeout: float) -> None:
        self._limit, self._timeout = limit, timeout
        self._waiting: deque[tuple[Key, Callable[[], Any], str]] = deque()
        self._running: dict[Call, Key] = {}

    def start(self, key: Key, call: Callable[[], Any], what: str = "an environment") -> None:
        self._waiting.append((key, call, what))
        self._fill()

    def finished(self, wait: bool) -> list[tuple[Key, Outcome]]:
        """Returns the calls that have returned, raised or timed out; with `wait`, at least one."""
        over = [(self._running.pop(call), _explained(call)) for call in finished(self._running, wait)]
        self._fill()
        return over

    def abandon(self) -> None:
        self._waiting.clear()
        while self._running:
            self._running.popitem()[0].abandon()

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            key, call, what = self._waiting.popleft()
            self._running[CALLER.start(what, call, seconds=self._timeout)] = key


def within(seconds: float, call: Callable[[], Any]) -> Outcome:
    """Makes one call, on a thread of its own."""
    return _explained(CALLER.start("an environment", call, seconds=seconds))


def _explained(call: Call) -> Outcome:
    if isinstance((outcome := call.wait()).error, TimedOut):
        return Outcome(error=TimeoutError(f"no answer in {call.seconds:g} s; --env-timeout sets the limit"))
    return outcome
