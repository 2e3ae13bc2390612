"""One engine behind one address."""

import secrets
import warnings
from typing import Any, Self

from starlette.datastructures import URL
from starlette.requests import Request as HttpRequest

from fastrl.engine import Engine, SamplingParams
from fastrl.serve.app import bearer, make_app, unknown_model
from fastrl.serve.batcher import MAX_QUEUE, Batcher
from fastrl.serve.endpoint import Endpoint
from fastrl.serve.errors import ApiError, unsupported
from fastrl.serve.listener import Listener, bind, is_loopback
from fastrl.serve.prompts import Prompter, too_long
from fastrl.serve.requests import ChatRequest, CompletionRequest, Request
from fastrl.serve.responses import Exchange

NO_KEY = "none"  # OpenAI's clients refuse to start without a key
POLL_SECONDS = 0.25
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


def check_address(host: str, api_key: str | None) -> None:
    if api_key is not None and not (api_key and all(33 <= ord(character) < 127 for character in api_key)):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    if api_key is None and not is_loopback(host):
        raise ValueError(
            f"{host!r} is not a loopback address, so others could reach the model: "
            "set a key with FASTRL_API_KEY or --api-key"
        )


class Server:
    """Serves `engine` under the name `model`. It takes requests at once, and `run` answers them.

    Port 0 is any free port. On an address other than loopback, `api_key` is required.
    """

    def __init__(
        self,
        engine: Engine,
        model: str,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        max_queue: int = MAX_QUEUE,
    ) -> None:
        check_address(host, api_key)
        self.model, self._api_key, self._stopped = model, api_key, False
        self._prompter, self._batcher = Prompter(engine), Batcher(engine, max_queue)
        self._listener = Listener(make_app(self._batcher, self._authorise), bind(host, port))
        self.endpoint = Endpoint(f"{self._listener.url}/v1", api_key or NO_KEY, model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def queued(self) -> int:
        """How many completions are running or waiting."""
        return self._batcher.queued

    def run(self) -> None:
        """Steps the engine on this thread, until `stop` or Ctrl-C."""
        try:
            while not self._stopped:
                try:
                    self._batcher.step(POLL_SECONDS)
                except Exception as error:  # such as running out of memory: later requests may fare better
                    message = f"the engine failed: {type(error).__name__}: {error}"
                    warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
                    self._batcher.abort(ApiError(500, message))
        finally:
            self._batcher.abort(ApiError(503, "the server is shutting down"))

    def stop(self) -> None:
        """Makes `run` return. Any thread or signal handler may call it."""
        self._stopped = True
        self._batcher.wake()

    def close(self) -> None:
        """Gives up the address."""
        self.stop()
        self._listener.close()

    def begin(self, request: Request, is_retry: bool) -> Exchange:
        if request.model not in (None, self.model):
            raise unknown_model(str(request.model), self.model)
        if missing := request.missing_samplers:
            raise unsupported(missing[0], "the engine samples by temperature, top_k, top_p and min_p alone")
        if isinstance(request, ChatRequest) and not self._prompter.templated:
            raise ApiError(
                400, "this model has no chat template: give it one with --chat-template-file", "messages"
            )
        prompts, room = self._prompter.prompts(request), self._prompter.room
        usual = COMPLETION_TOKENS if isinstance(request, CompletionRequest) else room
        longest = max(len(prompt.ids) for prompt in prompts)
        if request.max_tokens and longest + request.max_tokens > room:
            raise too_long(
                f"{longest} tokens and max_tokens asks for {request.max_tokens} more", room, "max_tokens"
            )
        defaults: dict[str, Any] = {"max_tokens": usual, "seed": secrets.randbits(62)}
        params = SamplingParams(**defaults | request.sampling())
        return self._prompter.exchange(request, prompts, params, self.model)

    def _authorise(self, http: HttpRequest) -> Self:
        if self._api_key is not None:
            if not secrets.compare_digest(bearer(http), self._api_key.encode()):
                raise ApiError(401, "the key is missing or wrong", code="invalid_api_key")
            return self
        # Loopback alone does not keep out a web page that is open on this machine.
        for place in filter(None, [f"//{http.headers.get('host', 'localhost')}", http.headers.get("origin")]):
            if not _names_loopback(place):
                raise ApiError(403, f"without a key, only loopback may be named, and not {place:.200}")
        return self


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(URL(url).hostname or "")
    except ValueError:
        return False
