"""A service that is down or asks for a pause says nothing about the model, and must not be trained on."""

import contextlib
import email.utils
import errno
import random
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fastrl.user_code.calling import POLL_SECONDS, Outcome

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each new attempt
PATIENCE_SECONDS = 30.0  # for all the pauses of one call, which leaves room inside --env-timeout
# Not 501 or 505, which will be the same next time. 52x are Cloudflare's and Anthropic's.
STATUSES = frozenset({408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
# The names that HTTP clients give to a server that hangs up or does not answer.
_UNREACHABLE = {
    *("RemoteProtocolError", "ConnectTimeout", "ReadTimeout", "WriteTimeout", "PoolTimeout"),
    *("IncompleteRead", "ServerDisconnectedError", "ClientPayloadError"),
}
_CLIENTS = ("socket", "ssl", "aiohttp")  # their timeouts are Python's own TimeoutError
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

_unanswered: ContextVar[list["Outage"]] = ContextVar("unanswered")


class Outage(RuntimeError):
    """A service cannot answer now. `retry_after` is the seconds that it asks for; inf means no retry."""

    def __init__(self, message: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def http_outage(who: str, status: object, retry_after: str | None) -> Outage | None:
    """The outage that a response stands for, given its status and its Retry-After header."""
    if not isinstance(status, int) or status not in STATUSES:
        return None
    seconds, text = 0.0, str(retry_after or "").strip()
    with contextlib.suppress(ValueError, OverflowError):  # RFC 9110 allows whole seconds, or a date
        if text.replace(".", "", 1).isdecimal():
            seconds = float(text)
        elif date := email.utils.parsedate_tz(text):
            seconds = email.utils.mktime_tz(date) - time.time()
    return Outage(f"{who} answered with HTTP status {status}", max(0.0, seconds))


def as_outage(error: BaseException | None) -> Outage | None:
    """Knows the errors of sockets, urllib, requests, httpx and aiohttp, and of clients built on them."""
    for cause in _causes(error):
        if isinstance(cause, Outage):
            return cause
        response = getattr(cause, "response", None)
        source = response if hasattr(response, "status_code") else cause
        if isinstance(status := getattr(source, "status_code", None) or getattr(source, "status", None), int):
            header = getattr(getattr(source, "headers", None), "get", lambda _: None)("Retry-After")
            return http_outage("a service", status, header)
        if _is_unreachable(cause):
            return Outage(f"a service cannot be reached: {type(cause).__name__}: {cause}")
    return None


def _is_unreachable(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, TimeoutError):  # any other may be about what the model asked for
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(str(f.f_globals.get("__name__")).partition(".")[0] in _CLIENTS for f in frames[-1:])
    dropped = isinstance(error, ConnectionError) and not isinstance(error, BrokenPipeError)
    no_route = isinstance(error, OSError) and error.errno in _NO_ROUTE
    return dropped or no_route or type(error).__name__ in _UNREACHABLE


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending += [error.__cause__ or error.__context__]
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def retrying(
    attempt: Callable[[], Outcome],
    first: Outcome | None = None,
    recognise: Callable[[BaseException | None], Outage | None] = as_outage,
) -> Outcome:
    """The first outcome that is no outage, or the last. `first` is that of an attempt made already."""
    outcome, left = first or attempt(), PATIENCE_SECONDS
    for pause in PAUSES:
        if (outage := recognise(outcome.error)) is None:
            break
        # Episodes that failed together must not come back together. The global generator is the user's.
        pause = outage.retry_after + pause * random.SystemRandom().uniform(0.5, 1.0)
        if (left := left - pause) < 0:
            break
        _sleep(pause)
        outcome = attempt()
    return outcome


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))


def report(outage: Outage) -> None:
    """For code that must return something all the same: the surrounding `strictly` will raise this."""
    _unanswered.get([]).append(outage)


def strictly(call: Callable[[], Any]) -> Any:
    """What `call` returns, unless an outage was reported on the way."""
    token = _unanswered.set([])
    try:
        result = call()
        if outages := _unanswered.get():
            raise outages[0]
        return result
    finally:
        _unanswered.reset(token)
