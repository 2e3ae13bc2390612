"""Runs the code that a command line names in a process of their own, where they can be killed.

One process holds all of a run's code, so that its parts share their modules' state as they would here.
"""

import ast
import contextlib
import functools
import importlib.machinery
import inspect
import itertools
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from fastrl.user_code import worker_child
from fastrl.user_code.calling import Call, Caller, Outcome, Remote, TimedOut
from fastrl.user_code.importing import is_import_path
from fastrl.user_code.outages import Outage

EXIT_SECONDS = 10.0  # for the user's atexit handlers

_workers: dict[str, "Worker"] = {}  # by the names of their functions


class Killed(Outage):
    """The worker died during this call, and no other call is known to be at fault."""


class Restarted(Outage):
    """The worker was killed for another call's fault. This one may be made again."""


def hung(outcome: Outcome) -> bool:
    return isinstance(outcome.error, TimedOut | Killed)


@dataclass
class _Request:
    call: Call
    message: bytes
    callbacks: Mapping[str, Callable[..., Any]]
    begun: bool = False


class Worker:
    """Imports `specs` when it starts, and again in a new process whenever the last one has died."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._specs = specs
        self._lock, self._sending = threading.RLock(), threading.Lock()
        self._numbers = itertools.count()
        self._requests: dict[int, _Request] = {}
        self._closed = False

    def open(self) -> bool:
        """False if the modules need the trainer's process, or fail to load: importing them here says why."""
        self._spawn()
        with contextlib.suppress(EOFError):
            if (variables := self._connection.recv()) is not None:
                os.environ.update(variables)  # what load_dotenv() sets may be meant for the trainer too
                self._listen(ready=True)
                return True
        return False

    def submit(
        self, call: Call, work: tuple[Any, ...], callbacks: Mapping[str, Callable[..., Any]], is_async: bool
    ) -> None:
        number = next(self._numbers)
        request = _Request(call, pickle.dumps((number, *work)), callbacks)
        call.proceed(functools.partial(self._send, pickle.dumps((number,))), is_async=is_async)
        with self._lock:
            if self._closed:
                return call.finish(
                    Outcome(error=RuntimeError("the worker process could not be started again"))
                )
            self._requests[number] = request
            self._send(request.message)

    def close(self) -> None:
        self._closed = True
        if not self._requests:
            self._send(pickle.dumps(None))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        self._process.kill()
        self._process.wait()

    def _spawn(self) -> None:
        (self._connection, theirs), (self._verdict, judged) = Pipe(), Pipe()
        passed = [theirs.fileno(), judged.fileno()]
        path = [folder for folder in sys.path if isinstance(folder, str)]
        source = (
            f"import sys; sys.path[:], sys.argv[:] = {path!a}, {sys.argv!a}; "
            f"from {worker_child.__name__} import serve; serve(*{passed}, {list(self._specs)!a})"
        )
        with theirs, judged:
            self._process = subprocess.Popen([sys.executable, "-uc", source], pass_fds=passed)

    def _send(self, message: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # if it has died, the listener sees to that
            self._connection.send_bytes(message)

    def _listen(self, ready: bool) -> None:
        arguments = [self._process, self._connection, ready]
        threading.Thread(target=self._receive, args=arguments, name="fastrl-worker", daemon=True).start()

    def _receive(self, process: subprocess.Popen[bytes], connection: Connection, ready: bool) -> None:
        with contextlib.suppress(EOFError, OSError):
            ready = ready or connection.recv() is not None
            while ready:
                self._take(*connection.recv())
        process.kill()
        status = process.wait()
        cause = "was killed" if status == -9 else f"ended with status {status}"
        culprit = os.read(self._verdict.fileno(), 64) if self._verdict.poll() else b""
        with self._lock:
            with self._sending:
                connection.close()
            self._closed |= not ready
            for number, request in list(self._requests.items()):
                if request.begun or request.call.outcome or self._closed:
                    message = f"the worker process {cause} during {request.call.what}"
                    innocent = culprit and int(culprit) != number
                    error = Restarted(message) if innocent else Killed(message, math.inf)
                    self._requests.pop(number).call.finish(Outcome(error=error))
            if not self._closed:
                self._spawn()
                self._listen(ready=False)
                for request in list(self._requests.values()):
                    self._send(request.message)

    def _take(self, number: int, reply: worker_child.Reply | None) -> None:
        if reply is None:
            request = self._requests[number]
            request.begun = True
            if request.call.seconds is not None:
                request.call.deadline = time.monotonic() + request.call.seconds
            return
        request = self._requests.pop(number)
        outcome = Outcome(reply.value, reply.error and reply.error.rebuilt())
        try:
            for name, args, kwargs in reply.callbacks:
                request.callbacks[name](*args, **kwargs)
        except Exception as error:
            outcome = Outcome(error=error)
        request.call.finish(outcome)


class InWorker(Remote):
    """`function(*leading, ...)` as run by the worker. Both are pickled, so `function` is one of fastrl's."""

    timed = True  # if not, only the worker's watchdog keeps the limit, and the call is abandoned from here

    def __init__(self, worker: Worker, function: Callable[..., Any], *leading: Any, is_async: bool = False):
        self.worker, self._function, self._leading, self._is_async = worker, function, leading, is_async

    def start(
        self, caller: Caller, what: str, seconds: float | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        call = Call(what, None if self.timed else seconds)
        call.deadline = math.inf  # until it has begun
        callbacks = {name: value for name, value in kwargs.items() if callable(value)}
        data = {name: value for name, value in kwargs.items() if name not in callbacks}
        work = caller, what, seconds, self.timed, self._function, (*self._leading, *args), data, [*callbacks]
        self.worker.submit(call, work, callbacks, self._is_async)
        return call


def worker_of(spec: str) -> Worker | None:
    return _workers.get(spec)


def function_in_worker(spec: str) -> InWorker | None:
    """A stand-in with the function's name and parameters, if a worker holds it."""
    if (worker := worker_of(spec)) is None:
        return None
    name, parameters, is_async = InWorker(worker, worker_child.describe, spec)()
    stand_in = InWorker(worker, worker_child.call_named, spec, is_async=is_async)
    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    signature = inspect.Signature(
        [
            inspect.Parameter(name, kinds(kind), default=None if optional else inspect.Parameter.empty)
            for name, kind, optional in parameters
        ]
    )
    vars(stand_in).update(__name__=name, __signature__=signature)
    return stand_in


@contextlib.contextmanager
def in_worker(
    functions: Iterable[str], others: Iterable[str] = (), envs: Sequence[str] = ()
) -> Iterator[None]:
    """While it lasts, the user's code among the specs `functions` and `envs` runs in a worker, if all can.

    None does if any of the strings `others` names more of the user's code, which might share their state.
    """
    sources = {spec: source for spec in [*functions, *envs] if (source := source_of(spec))}
    can_move = (_may_hang(path) if spec in envs else _is_def(spec, path) for spec, path in sources.items())
    if not sources or any(map(source_of, others)) or not all(can_move):
        yield
        return
    with contextlib.closing(Worker(list(sources))) as worker:
        try:
            _workers.update(dict.fromkeys(sources if worker.open() else (), worker))
            yield
        finally:
            _workers.clear()


def source_of(spec: str) -> Path | None:
    """The file of the user's that `spec` names, found without importing anything."""
    place = spec.rpartition(":")[0]
    if not is_import_path(spec) or place.partition(".")[0] == "fastrl":
        return None
    if place.endswith(".py"):
        return Path(place).expanduser()
    found, folders = None, [*sys.path, os.getcwd()]
    for part in place.split("."):
        if not part.isidentifier() or not (found := importlib.machinery.PathFinder.find_spec(part, folders)):
            return None
        folders = [str(Path(folder, part)) for folder in folders] if found.submodule_search_locations else []
    return Path(found.origin) if found and found.origin else None


def _parsed(source: Path) -> ast.Module:
    try:
        return ast.parse(source.read_bytes())
    except (OSError, SyntaxError, ValueError):  # importing it will say what is wrong
        return ast.Module([], [])


def _may_hang(source: Path) -> bool:
    """An environment that is `inline` has promised not to, and is faster in the trainer's process."""
    classes = (node for node in _parsed(source).body if isinstance(node, ast.ClassDef))
    return not any(ast.unparse(line) == "inline = True" for node in classes for line in node.body)


def _is_def(spec: str, source: Path) -> bool:
    """Whether the name is a `def` of that file or a list of them. An object may have state to share."""
    body = _parsed(source).body
    wanted = [name := spec.rpartition(":")[2]]
    for node in body:
        match node:
            case ast.Assign([ast.Name(target)], value) if target == name:
                items = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
                wanted = [getattr(item, "id", "") for item in items]
    return set(wanted) <= {n.name for n in body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
