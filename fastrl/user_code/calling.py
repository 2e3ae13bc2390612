"""The one way of waiting on what users write, plain or async, for a limited time."""

import abc
import asyncio
import contextlib
import contextvars
import ctypes
import functools
import inspect
import itertools
import math
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from fastrl.user_code.watchdog import watchdog

POLL_SECONDS = 0.25  # a thread that waits can itself be abandoned only between waits
_STARTING = threading.Lock()  # episodes on many threads may be the first to need a loop
_SERIALS = itertools.count()
_enclosing: contextvars.ContextVar["Call"] = contextvars.ContextVar("enclosing")  # the call on this thread


class TimedOut(TimeoutError):
    """The call's own limit has passed. A TimeoutError that the function raises is not one of these."""


class Abandoned(BaseException):
    """Raised inside a call that nobody waits for any more, so that a busy loop does not run for ever."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def attempt(call: Callable[[], Any]) -> Outcome:
    """Runs it here and now, with no limit."""
    try:
        return Outcome(call())
    except (KeyboardInterrupt, Abandoned):
        raise
    except BaseException as error:  # user code may call sys.exit, or be cancelled
        return Outcome(error=error)


class Call:
    """A call in progress."""

    def __init__(self, what: str, seconds: float | None) -> None:
        self.what, self.seconds = what, seconds
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.outcome: Outcome | None = None
        self._done: futures.Future[None] = futures.Future()
        self._returned: futures.Future[None] = futures.Future()
        self._lock = threading.Lock()
        self._stop: Callable[[], object] | None = None

    def wait(self) -> Outcome:
        """Past the limit, the call is abandoned and its error is `TimedOut`."""
        self._await(self._done)
        assert self.outcome is not None
        return self.outcome

    def wait_without_limit(self) -> Outcome:
        """For a call whose limit is kept by whoever may abandon it."""
        self._done.result()
        return self.wait()

    def wait_unless_async(self) -> None:
        """Lets plain functions run one after another, and async ones overlap."""
        self._await(self._returned)

    def is_over(self) -> bool:
        if self.outcome is None and self.deadline is not None and time.monotonic() >= self.deadline:
            self.abandon(TimedOut(f"timed out after {self.seconds:g} s"))
        return self.outcome is not None

    def abandon(self, error: BaseException | None = None) -> None:
        """Unless the call is over, cancels its coroutine or interrupts its thread."""
        with self._lock:
            stop, self._stop = self._stop, None
            if self._settle(Outcome(error=error or RuntimeError(f"{self.what} was abandoned"))) and stop:
                stop()

    def finish(self, outcome: Outcome) -> None:
        with self._lock:
            self._settle(outcome)

    def proceed(self, stop: Callable[[], object] | None, *, is_async: bool = False) -> bool:
        """Notes what stops the call from now on. False if it has been abandoned already."""
        with self._lock:
            self._stop = stop
            if is_async and not self._returned.done():
                self._returned.set_result(None)
            return self.outcome is None

    def _settle(self, outcome: Outcome) -> bool:
        if self.outcome is not None:
            return False
        self.outcome, self._stop = outcome, None
        for future in (self._returned, self._done):
            if not future.done():
                future.set_result(None)
        return True

    def _await(self, future: futures.Future[None]) -> None:
        try:
            while not future.done() and not self.is_over():
                futures.wait([future], _next_look([self]))
        except BaseException:  # Ctrl-C, or whoever waited for this thread has given up
            self.abandon()
            raise


def finished(calls: Collection[Call], wait: bool) -> list[Call]:
    """Those that have returned, raised or timed out by now; with `wait`, at least one if there are any."""
    while not (over := [call for call in calls if call.is_over()]) and wait and calls:
        futures.wait([call._done for call in calls], _next_look(calls), futures.FIRST_COMPLETED)
    return over


def linger(calls: Collection[Call], seconds: float) -> None:
    """Gives calls whose outcome does not matter some time to finish, and leaves the rest running."""
    futures.wait([call._done for call in calls], seconds)


def _next_look(calls: Collection[Call]) -> float:
    soonest = min(call.deadline or math.inf for call in calls)
    return max(0.0, min(POLL_SECONDS, soonest - time.monotonic()))


class Remote(abc.ABC):
    """A function that runs in another process, which keeps the time limit itself."""

    @abc.abstractmethod
    def start(
        self,
        caller: "Caller",
        what: str,
        seconds: float | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Call:
        """Sends the call there, where a copy of `caller` starts it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.start(_DIRECT, "a function", None, args, kwargs).wait().result()


def take_limit() -> tuple[str, float | None]:
    """The name and limit of the call on this thread, whose clock stops: another process is to keep it."""
    if (call := _enclosing.get(None)) is None:
        return "a function", None
    call.deadline = None
    return call.what, call.seconds


class Caller:
    """Starts calls. `name` is given to the threads that run them.

    Its async calls share one event loop on a thread of its own. That works where the caller's thread runs
    a loop already, and a client or semaphore that a function keeps between steps stays on its loop.

    An abandoned thread is interrupted if it has been computing. One that has been waiting is left to finish,
    as it may hold a lock that other calls need, unless `always_interrupt`.
    """

    def __init__(self, name: str, *, always_interrupt: bool = False) -> None:
        self._name, self._always_interrupt = name, always_interrupt
        self._loop: asyncio.AbstractEventLoop | None = None
        self._serial = next(_SERIALS)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, (self._serial, self._name, self._always_interrupt)

    def start(
        self,
        what: str,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        seconds: float | None = None,
        inline: bool = False,
    ) -> Call:
        """Begins `function(*args, **kwargs)`, which messages call `what`.

        A plain function gets a thread only if it has a limit. Otherwise it runs here, where signals and
        torch's modes work as usual; so does an `inline` one, which has promised never to wait.
        """
        seconds = None if seconds == math.inf else seconds
        if isinstance(function, Remote):
            return function.start(self, what, seconds, args, kwargs or {})
        call = Call(what, seconds)

        def run() -> Any:
            return function(*args, **kwargs or {})

        if inline or inspect.iscoroutinefunction(function):
            self._go_on(call, attempt(run))
        elif seconds is None:
            with _watching(call):
                outcome = attempt(run)
            self._go_on(call, outcome)
        else:
            watchdog.start()
            # A thread cannot be killed; as a daemon, a stuck one at least lets the process exit.
            context, work = contextvars.copy_context(), [self._on_thread, call, run]
            threading.Thread(target=context.run, args=work, name=self._name, daemon=True).start()
        return call

    def _on_thread(self, call: Call, run: Callable[[], Any]) -> None:
        thread, began = threading.get_ident(), time.monotonic()

        def stop() -> None:
            if self._always_interrupt or _cpu_seconds(thread) > 0.05 * (time.monotonic() - began):
                _interrupt(thread)

        _enclosing.set(call)
        with contextlib.suppress(Abandoned), _watching(call):
            if call.proceed(stop):
                try:
                    outcome = attempt(run)
                except KeyboardInterrupt as error:  # its own, for signals go to the main thread
                    outcome = Outcome(error=RuntimeError(repr(error)))
                finally:
                    call.proceed(None)  # nothing may look at this thread once it has ended
                self._go_on(call, outcome)

    def _go_on(self, call: Call, outcome: Outcome) -> None:
        if not inspect.isawaitable(outcome.value):
            return call.finish(outcome)
        watchdog.start()
        with _STARTING:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                name = f"{self._name}-loop"
                threading.Thread(target=_serve, args=[self._loop], name=name, daemon=True).start()
                weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        call.proceed(None, is_async=True)
        self._loop.call_soon_threadsafe(_begin, call, outcome.value, context=contextvars.copy_context())


@functools.cache
def _copy(serial: int, name: str, always_interrupt: bool) -> Caller:
    """One for each caller of the other process, so that the same calls share an event loop here."""
    return Caller(name, always_interrupt=always_interrupt)


_DIRECT = Caller("fastrl-function")
_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


def _begin(call: Call, awaitable: Awaitable[Any]) -> None:
    task = asyncio.create_task(_await(call, awaitable))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def _await(call: Call, awaitable: Awaitable[Any]) -> None:
    loop, task, thread = asyncio.get_running_loop(), asyncio.current_task(), threading.get_ident()
    assert task is not None

    def stop() -> None:
        loop.call_soon_threadsafe(task.cancel)
        if asyncio.current_task(loop) is task:  # it computes without awaiting, and so blocks all the others
            _interrupt(thread)

    try:
        if not call.proceed(stop):
            getattr(awaitable, "close", lambda: None)()
            return
        with _watching(call):
            outcome = Outcome(await awaitable)
    except (SystemExit, KeyboardInterrupt) as error:  # whoever waits must not take these for its own
        outcome = Outcome(error=RuntimeError(repr(error)))
    except BaseException as error:
        outcome = Outcome(error=error)
    call.finish(outcome)


def _watching(call: Call) -> contextlib.AbstractContextManager[None]:
    """A call without a limit, such as an async method of an environment, is under the enclosing one's."""
    limited = call if call.deadline else _enclosing.get(call)
    return watchdog.watching(limited.what, limited.seconds, limited.deadline)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on leaving, lets cancelled calls clean up
        while True:
            with contextlib.suppress(Abandoned):  # meant for a call that has just let go of the loop
                return loop.run_forever()


def _cpu_seconds(thread: int) -> float:
    """0 where the system does not tell."""
    known = hasattr(time, "pthread_getcpuclockid")
    return time.clock_gettime(time.pthread_getcpuclockid(thread)) if known else 0.0


def _interrupt(thread: int) -> None:
    """The exception arrives when the thread next runs Python. One that is stuck in native code stays."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Abandoned))
