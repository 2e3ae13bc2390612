"""Runs calls into environments beside the engine, and gives up on those that hang."""

import ctypes
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

Key = TypeVar("Key")


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Abandoned(BaseException):
    """Raised inside a call that ran out of time, so that a busy loop does not hold the GIL for ever."""


def attempt(call: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(call())
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # an environment may call sys.exit, or be cancelled
        return Outcome(error=error)


class Workers(Generic[Key]):
    """At most `limit` calls run at once, each on a thread. A call's time counts from when it starts."""

    def __init__(self, limit: int, timeout: float) -> None:
        self._limit, self._timeout = limit, timeout
        self._waiting: deque[tuple[Key, Callable[[], Any]]] = deque()
        self._running: dict[threading.Thread, tuple[Key, float]] = {}  # oldest first
        self._done: queue.SimpleQueue[tuple[threading.Thread, Outcome]] = queue.SimpleQueue()

    def start(self, key: Key, call: Callable[[], Any]) -> None:
        self._waiting.append((key, call))
        self._fill()

    def finished(self, wait: bool) -> Iterator[tuple[Key, Outcome]]:
        """The calls that have returned, raised or timed out by now; with `wait`, at least one."""
        while self._running:
            oldest, (_, deadline) = next(iter(self._running.items()))
            try:
                thread, outcome = self._done.get(wait, max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                if time.monotonic() < deadline:
                    if wait:
                        continue
                    return
                _abandon(oldest)
                late = TimeoutError(f"no answer in {self._timeout:g} s; --env-timeout sets the limit")
                thread, outcome = oldest, Outcome(error=late)
            if thread in self._running:  # or it was given up on
                key, _ = self._running.pop(thread)
                self._fill()
                wait = False
                yield key, outcome

    def abandon(self) -> None:
        self._waiting.clear()
        for thread in self._running:
            _abandon(thread)
        self._running.clear()

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._limit:
            key, call = self._waiting.popleft()
            thread = threading.Thread(target=self._run, args=[call], name="fastrl-env", daemon=True)
            self._running[thread] = (key, time.monotonic() + self._timeout)
            thread.start()

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self._done.put((threading.current_thread(), Outcome(call())))
        except Abandoned:
            pass
        except BaseException as error:
            self._done.put((threading.current_thread(), Outcome(error=error)))


def within(seconds: float, call: Callable[[], Any]) -> Outcome:
    """One call, on a thread of its own."""
    workers = Workers[None](1, seconds)
    try:
        workers.start(None, call)
        return next(workers.finished(wait=True))[1]
    finally:
        workers.abandon()


def _abandon(thread: threading.Thread) -> None:
    """The exception arrives when the thread next runs Python. One stuck in native code stays, as a daemon."""
    if thread.is_alive() and thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Abandoned))
