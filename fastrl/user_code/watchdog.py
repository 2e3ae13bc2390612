"""Ends this process when user code holds the interpreter lock past its time limit.

Inside one native call that keeps the lock, such as 9**9**9 or a backtracking regex, no other thread and no
signal handler runs. So each call is announced to a small process, which notices when this one falls silent.
"""

import contextlib
import faulthandler
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

HEARTBEAT_SECONDS = 0.2
_SHOW_STACK = getattr(signal, "SIGRTMAX", 0)  # only Linux can aim a signal at one thread of another process

request: ContextVar[int | None] = ContextVar("request", default=None)  # what a worker is running this for


class Watchdog:
    """After `patience` seconds of silence past a limit, or after SIGTERM, it kills us and prints `advice`."""

    _process: subprocess.Popen[bytes] | None
    _starting: threading.Lock
    _hears_signals: bool

    def __init__(self, patience: float, advice: str) -> None:
        self.patience, self.advice = patience, advice
        self.verdict: int | None = None  # a descriptor that is told the culprit's `request`
        self._numbers = itertools.count()
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    @contextlib.contextmanager
    def watching(self, what: str, seconds: float | None, deadline: float | None) -> Iterator[None]:
        """To be entered on the thread that runs the user's code."""
        self.start()
        number = next(self._numbers)
        try:
            self._watched.add(number)
            self._send([number, what[:300], seconds, deadline, threading.get_native_id(), request.get()])
            yield
        finally:
            self._send([number])
            self._watched.discard(number)  # last, so that an interruption here cannot leave it unattended

    def start(self) -> None:
        """Only when called on the main thread can it arrange to hear of SIGTERM."""
        if self._process is None:
            with self._starting:
                self._process = self._process or self._spawn()
        if not self._hears_signals and threading.current_thread() is threading.main_thread():
            self._hears_signals = True
            # The interpreter writes a signal's number there at once, without its lock.
            if (taken := signal.set_wakeup_fd(self._signals, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)  # an event loop needs it more

    def _spawn(self) -> subprocess.Popen[bytes]:
        (messages, self._messages), (signals, self._signals) = os.pipe(), os.pipe()
        os.set_blocking(self._signals, False)
        if _SHOW_STACK:
            faulthandler.register(_SHOW_STACK, file=2, all_threads=False)
        arguments = [os.getpid(), signals, int(_SHOW_STACK), self.patience, self.advice, self.verdict]
        command = [
            sys.executable,
            "-IS",
            str(Path(__file__).with_name("watchdog_child.py")),
            json.dumps(arguments),
        ]
        passed = [signals] if self.verdict is None else [signals, self.verdict]
        try:
            process = subprocess.Popen(command, stdin=messages, stdout=subprocess.DEVNULL, pass_fds=passed)
        finally:
            os.close(messages)
            os.close(signals)
        threading.Thread(target=self._beat, name="fastrl-heartbeat", daemon=True).start()
        return process

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if self._watched:
                self._send([])

    def _send(self, message: list[object]) -> None:
        with contextlib.suppress(OSError):  # someone has killed it, or the user's code has forked
            os.write(self._messages, json.dumps(message).encode() + b"\n")  # short enough to be atomic

    def _forget(self) -> None:
        if getattr(self, "_hears_signals", False):  # a forked child's SIGTERM is not ours
            signal.set_wakeup_fd(-1)
        self._process = None
        self._starting = threading.Lock()
        self._watched: set[int] = set()
        self._messages = self._signals = -1
        self._hears_signals = False


watchdog = Watchdog(
    5.0,
    "Python cannot interrupt it, so this process is ended. "
    "A run goes on from its last checkpoint (see --save-every) with --resume.",
)
