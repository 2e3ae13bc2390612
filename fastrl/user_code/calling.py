"""Calls to a user's function, plain or async, that can be given up on."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

_STARTING = threading.Lock()  # episodes on many threads may be the first to need a loop


class Caller:
    """Starts calls and hands back futures.

    All async calls share one event loop on a thread of its own. That works where the caller's thread runs
    a loop already, and a client or semaphore that a function keeps between steps stays on its loop.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, call: Callable[[], Any], *, threaded: bool) -> Future[Any]:
        """Unless `threaded`, a plain function runs here, where signals and torch's modes work as usual."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # from here on, cancel() leaves it alone

        def run() -> None:
            try:
                future.set_result(call())
            except (Exception, SystemExit) as error:
                future.set_exception(error)

        if threaded:
            # A thread cannot be killed; as a daemon, a stuck one at least lets the process exit.
            threading.Thread(target=run, name="fastrl-reward", daemon=True).start()
        else:
            run()
        return future

    def resume(self, result: Any) -> Future[Any]:
        """The future of what a call returned: awaited if it is awaitable, else ready."""
        if not inspect.isawaitable(result):
            return self.start(lambda: result, threaded=False)
        with _STARTING:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=[self._loop], name="fastrl-reward", daemon=True).start()
                weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        return asyncio.run_coroutine_threadsafe(_await(result), self._loop)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on leaving, lets cancelled calls clean up
        loop.run_forever()


async def _await(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop and leave the caller waiting
        raise RuntimeError(repr(error)) from error
