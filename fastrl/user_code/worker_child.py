"""The worker's own process. It calls functions as the trainer would, so its own watchdog kills it."""

import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from fastrl.user_code.calling import Call
from fastrl.user_code.importing import import_object
from fastrl.user_code.outages import Outage, as_outage
from fastrl.user_code.watchdog import request, watchdog

TRAINERS_LIBRARIES = ("torch", "transformers")
_TOLD_APART = (ValueError, ImportError, NotImplementedError)  # by the trainer, besides fastrl's own


class Failure(NamedTuple):
    """An exception, without the user's classes, which the trainer has not imported."""

    name: str
    base: type[BaseException]
    message: str
    trace: str
    place: str
    outage: Outage | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        ours = (k for k in type(error).__mro__ if k in _TOLD_APART or k.__module__.startswith("fastrl."))
        trace, outage = "".join(traceback.format_exception(error)), as_outage(error)
        outage = outage and Outage(str(outage), outage.retry_after)
        return cls(type(error).__name__, next(ours, Exception), str(error), trace, place_of(error), outage)

    def rebuilt(self) -> BaseException:
        error: BaseException = type(self.name, (self.base,), {"_place": self.place})(self.message)
        error.__cause__ = RuntimeError(f"in the worker process:\n{self.trace}")
        error.__cause__.__cause__ = self.outage
        if isinstance(error, Outage) and self.outage:
            error.retry_after = self.outage.retry_after
        return error


def place_of(error: BaseException) -> str:
    """The file and line that raised it, here or in the worker, if any did."""
    frames = traceback.extract_tb(error.__traceback__)
    return getattr(error, "_place", f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else "")


class Reply(NamedTuple):
    value: Any
    error: Failure | None
    callbacks: list[Any]  # the name and the arguments of each call to one, to be repeated in the trainer


class _NeedsTrainer(BaseException):
    """A module that imports the trainer's libraries may mean to change them, or to share its GPU."""


class _RefusingFinder:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in TRAINERS_LIBRARIES:
            raise _NeedsTrainer


@functools.cache
def loaded(spec: str) -> Any:
    return import_object(spec, "function")


def describe(spec: str) -> tuple[str, list[tuple[str, int, bool]], bool]:
    function = loaded(spec)
    declared = inspect.signature(function).parameters.values()
    parameters = [(p.name, int(p.kind), p.default is not p.empty) for p in declared]
    name = getattr(function, "__name__", type(function).__name__)
    return name, parameters, inspect.iscoroutinefunction(function)


def call_named(spec: str, /, *args: Any, **kwargs: Any) -> Any:
    return loaded(spec)(*args, **kwargs)


def serve(descriptor: int, verdict: int, specs: list[str]) -> None:
    """A message is a call to start, or only the number of one to abandon."""
    os.set_inheritable(descriptor, False)
    connection, sending, calls = Connection(descriptor), threading.Lock(), dict[int, Call]()
    os.register_at_fork(after_in_child=connection.close)  # or a pool of the user's would hide our death
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer decides when the job ends
        signal.signal(number, lambda *_: None)
    watchdog.patience, watchdog.advice = 1.0, "Its worker process is killed and started again."
    watchdog.verdict = verdict

    def send(message: object) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send(message)

    def answer(number: int, timed: bool, callbacks: list[Any]) -> None:
        value, error = calls[number].wait() if timed else calls[number].wait_without_limit()
        del calls[number]
        try:
            send((number, Reply(_plain(value), Failure.of(error) if error else None, callbacks)))
        except Exception as failure:
            send((number, Reply(None, Failure.of(failure), [])))

    send(variables := _load(specs))
    with contextlib.suppress(EOFError, ConnectionError):
        while variables is not None and (message := connection.recv()):
            number, *work = message
            if not work:
                if call := calls.get(number):
                    call.abandon()
                continue
            caller, what, seconds, timed, function, args, kwargs, names = work
            callbacks: list[Any] = []
            kwargs |= {name: functools.partial(_record, callbacks, name) for name in names}
            send((number, None))
            request.set(number)
            calls[number] = caller.start(what, function, args, kwargs, seconds=seconds)
            threading.Thread(target=answer, args=[number, timed, callbacks], daemon=True).start()


def _load(specs: list[str]) -> dict[str, str] | None:
    """The environment variables that the modules set, or None if they cannot run here."""
    before = dict(os.environ)
    sys.meta_path.insert(0, finder := _RefusingFinder())
    try:
        for spec in specs:
            loaded(spec)
    except (_NeedsTrainer, ValueError):
        return None
    finally:
        sys.meta_path.remove(finder)
    return dict(os.environ.items() - before.items())


def _record(callbacks: list[Any], name: str, /, *args: Any, **kwargs: Any) -> None:
    callbacks.append(_plain([name, args, kwargs]))


def _plain(value: Any) -> Any:
    """Built-in types only, so that the trainer can unpickle it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, bool):
        return value
    for kind in (int, float, str, bytes):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return [_plain(item) for item in value]
    with contextlib.suppress(TypeError, ValueError):
        return float(value)  # a Fraction, a Decimal, a number of sympy's
    return str(value)
