"""The HTTP routes: reads a request, has a session turn it into a job, and sends what the job draws."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fastrl.serve.batcher import Batcher
from fastrl.serve.errors import ApiError
from fastrl.serve.requests import ChatRequest, CompletionRequest, Request
from fastrl.serve.responses import Exchange

MAX_BODY = 16 << 20  # bytes
LARGE_BODY = 64 << 10  # from this size on, tokenising on the event loop would stall other clients' streams


class Session(Protocol):
    """What stands behind one base URL."""

    model: str

    def begin(self, request: Request, is_retry: bool) -> Exchange:
        """Its job may be finished already. Any thread may call this."""


def make_app(batcher: Batcher, authorise: Callable[[HttpRequest], Session], prefix: str = "") -> Starlette:
    """`authorise` finds the session that a request may use, or raises ApiError."""
    created = int(time.time())

    async def models(http: HttpRequest) -> Response:
        name = authorise(http).model
        card = {"id": name, "object": "model", "created": created, "owned_by": "fastrl"}
        if (wanted := http.path_params.get("model")) and wanted != name:
            raise unknown_model(wanted, name)
        return _json(card if wanted else {"object": "list", "data": [card]})

    def completing(kind: type[Request]) -> Callable[[HttpRequest], Any]:
        async def complete(http: HttpRequest) -> Answer:
            session, body = authorise(http), await _body(http)
            is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients send it

            def begin() -> Exchange:
                return session.begin(kind.parse(body), is_retry)

            exchange = begin() if len(body) < LARGE_BODY else await asyncio.to_thread(begin)
            return Answer(exchange, batcher)

        return complete

    routes = [
        Route(f"{prefix}/v1/chat/completions", completing(ChatRequest), methods=["POST"]),
        Route(f"{prefix}/v1/completions", completing(CompletionRequest), methods=["POST"]),
        Route(f"{prefix}/v1/models", models),
        Route(f"{prefix}/v1/models/{{model:path}}", models),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _refuse))


def bearer(http: HttpRequest) -> bytes:
    """The request's key, which is empty if it has none."""
    scheme, _, key = http.headers.get("authorization", "").partition(" ")
    return key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def unknown_model(wanted: str, served: str) -> ApiError:
    return ApiError(404, f"the model here is {served!r}, not {wanted!r:.200}", "model", "model_not_found")


class Answer:
    """The response to a job, whole or streamed. If the client leaves, the job is cancelled."""

    def __init__(self, exchange: Exchange, batcher: Batcher) -> None:
        self._exchange, self._job, self._batcher = exchange, exchange.job, batcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        self._leaving = asyncio.ensure_future(receive())  # after the body, only a disconnection can come
        self._leaving.add_done_callback(lambda _: job.changed.set())
        try:
            if not job.finished:
                self._batcher.submit(job)
            if not await self._news():
                return
            if job.error:
                raise job.error
            if job.streamed:
                await self._stream(send)
            else:
                response, job.sent = _json(self._exchange.whole(job.drawn)), job.drawn
                await response(scope, receive, send)
        finally:
            self._leaving.cancel()
            self._batcher.cancel(job)
            job.abandoned = not job.sent

    async def _news(self) -> bool:
        """Waits until the job has more to say. False if nobody listens any more."""
        if self._job.running:
            await self._job.changed.wait()
            self._job.changed.clear()
        return not self._leaving.done()

    async def _stream(self, send: Send) -> None:
        job, stream = self._job, self._exchange.stream()
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        over = False
        while not over:
            over = not job.running  # read first: the engine's thread sets it last
            drawn, error = job.drawn, job.error
            chunks = [error.body()] if over and error else stream.chunks(drawn)
            events = b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)
            if any(choice.token_ids for choice in drawn) and not error:
                job.sent = drawn
            if over:
                events += b"data: [DONE]\n\n"
            await send({"type": "http.response.body", "body": events, "more_body": not over})
            if not (over or await self._news()):
                return


async def _body(http: HttpRequest) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    return bytes(body)


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"there is no {http.method} {http.url.path:.200}: use chat completions, completions or models"
        )
        error = ApiError(error.status_code, message, code="unknown_url")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"{type(error).__name__}: {error}")
    return _json(error.body(), error.status, error.headers())
