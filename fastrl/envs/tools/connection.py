"""Something costly that all episodes share: opened once, opened again if it dies, closed at exit."""

import asyncio
import atexit
import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from fastrl.envs.tools.tool import ToolError
from fastrl.envs.tools.waiting import call_within
from fastrl.user_code.outages import Outage

START_SECONDS = 120
STOP_SECONDS = 30

T = TypeVar("T")


class Connection(Generic[T]):
    """Holds a context manager open. One task enters and leaves it, as anyio's cancel scopes demand."""

    def __init__(self, what: str, connect: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> None:
        self._connect = connect
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        try:
            call_within(START_SECONDS, self.get)
        except BaseException as error:
            self.close()
            if not isinstance(error, Exception):
                raise
            raise ValueError(f"{what} did not start: {_first(error)}") from error
        atexit.register(self.close)  # after the event loop's own handler, so it runs before that one

    async def get(self) -> T:
        if self._closed:
            raise ToolError("this tool has been closed")
        if self._task is None or self._task.done() or self._stop.is_set():
            self._ready: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            self._stop: asyncio.Event = asyncio.Event()
            self._task = asyncio.create_task(self._hold(self._ready, self._stop, self._task))
        return await asyncio.shield(self._ready)

    def discard(self, dead: T) -> None:
        """Have the next `get` connect anew, unless another episode has seen to that."""
        if self._ready.done() and not self._ready.exception() and self._ready.result() is dead:
            self._stop.set()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed = True
        with contextlib.suppress(TimeoutError):
            call_within(STOP_SECONDS, self._finish)

    async def _finish(self) -> None:
        if self._task:
            self._stop.set()
            if not self._ready.done():
                self._task.cancel()
            await asyncio.wait([self._task])

    async def _hold(
        self, ready: asyncio.Future[T], stop: asyncio.Event, last: asyncio.Task[None] | None
    ) -> None:
        try:
            if last:
                await asyncio.wait([last])
            async with asyncio.timeout(START_SECONDS) as limit, self._connect() as value:
                limit.reschedule(None)
                ready.set_result(value)
                await stop.wait()
        except BaseException as error:
            if not ready.done():
                ready.set_exception(Outage(_first(error)))


def _first(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
