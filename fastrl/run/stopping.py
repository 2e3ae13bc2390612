"""Signals, as exceptions that come only where the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP on its way out. A SystemExit would be taken for a fault of whatever user code ran."""


def _never() -> bool:
    return False


def _always() -> bool:
    return True


class Signals:
    """Makes exceptions of Ctrl-C, SIGTERM and SIGHUP. Only the main thread's run is affected.

    A lone process takes them at once, except where they are `held`. One of several ranks must stay in step
    with the others, and takes them only where they are `allowed`. A signal is remembered until the run has
    ended, so that code which swallows the exception cannot make it go on.
    """

    def __init__(self) -> None:
        self._reset(among_ranks=False)

    @contextlib.contextmanager
    def caught(self, among_ranks: bool) -> Iterator[None]:
        replaced: dict[int, Any] = {}
        if _in_main_thread():
            self._reset(among_ranks)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # A program's own handler stays, and so does nohup.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    replaced[number] = signal.signal(number, self._handle)
        try:
            yield
        except Terminated as error:
            stop = SystemExit(*error.args)
            stop.__notes__ = getattr(error, "__notes__", [])
            raise stop from None
        finally:
            while replaced:
                signal.signal(*replaced.popitem())
            if _in_main_thread():
                self._reset(among_ranks=False)

    @contextlib.contextmanager
    def held(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """A signal in this block waits for the next `check`, and `on_wait` is told so."""
        self._on_wait = on_wait
        with self._switched(_always):
            yield

    def released(
        self, until: Callable[[], bool] = _never, check: bool = True
    ) -> AbstractContextManager[None]:
        """Inside `held`, goes around work that can be dropped as long as `until` returns False.

        Without `check`, a signal that has come already goes on waiting.
        """
        return self._switched(self._holding if self._among_ranks else until, check)

    def allowed(self) -> AbstractContextManager[None]:
        """Goes around work in which a rank does not talk to the others."""
        return self._switched(_never if self._among_ranks else self._holding, check=self._among_ranks)

    def check(self) -> None:
        """Raises the signal that has come, if one has."""
        if self._received and _in_main_thread():
            raise KeyboardInterrupt if self._received == signal.SIGINT else Terminated(128 + self._received)

    def _reset(self, among_ranks: bool) -> None:
        self._among_ranks, self._received = among_ranks, 0
        self._holding: Callable[[], bool] = _always if among_ranks else _never
        self._on_wait = lambda: None

    @contextlib.contextmanager
    def _switched(self, holding: Callable[[], bool], check: bool = False) -> Iterator[None]:
        if not _in_main_thread():
            yield
            return
        before = self._holding
        try:
            self._holding = holding
            if check:
                self.check()
            yield
        finally:
            self._holding = before

    def _handle(self, number: int, _: object) -> None:
        if self._received:
            # A person who asks twice does not want to wait. But launchers, schedulers and closing terminals
            # all repeat themselves, and that must not cut the saving short.
            if number == signal.SIGINT and not self._among_ranks:
                raise KeyboardInterrupt
            return
        self._received = number
        if not self._holding():
            self.check()
        self._on_wait()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


SIGNALS = Signals()  # a process has only one set of handlers
