"""An HTTP client for the MCP SDK that tells a server's troubles from the failures of its tools.

The SDK reports a 429 like any other error, and closes the shared session when one request cannot connect.
"""

import json
import math
from typing import Any

import httpx2

from fastrl.user_code.outages import http_outage

# As JSON-RPC error codes, outside the range that the protocol reserves.
EXPIRED, UNAVAILABLE, INTERRUPTED = 870001, 870002, 870003
_HANDSHAKE = ("server/discover", "initialize", "notifications/initialized")


class Client(httpx2.AsyncClient):
    """Answers a request that the server did not, with an error of one of the codes above."""

    def __init__(self) -> None:
        super().__init__(timeout=httpx2.Timeout(30, read=300))  # the SDK's own

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        message = json.loads(request.content) if request.method == "POST" else {}
        # The handshake's failures are the SDK's to handle.
        if not message or message.get("method") in _HANDSHAKE:
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
            if not (trouble := await _trouble(response)):
                return response
            await response.aclose()
        except httpx2.TransportError as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
            trouble = (
                UNAVAILABLE if unsent else INTERRUPTED,
                f"the MCP server cannot be reached: {error!r}",
                0,
            )
        if not {"id", "method"} <= message.keys():  # a notification or a reply, which is dropped
            return httpx2.Response(202, request=request)
        code, text, retry_after = trouble
        failure = {"code": code, "message": text, "data": str(retry_after)}
        return httpx2.Response(
            200, json={"jsonrpc": "2.0", "id": message["id"], "error": failure}, request=request
        )


async def _trouble(response: httpx2.Response) -> tuple[int, str, float] | None:
    """The code, the message and the seconds to wait."""
    if (status := response.status_code) < 400:
        return None
    if outage := http_outage("the MCP server", status, response.headers.get("Retry-After")):
        return UNAVAILABLE, str(outage), outage.retry_after
    # The specification prescribes 404. Servers written after the TypeScript SDK's example answer 400.
    if "Mcp-Session-Id" in response.request.headers and (
        status == 404 or (status == 400 and b"session" in (await response.aread()).lower())
    ):
        return EXPIRED, "the MCP server has ended its session", 0
    if status in (401, 403) or "json" not in response.headers.get("Content-Type", ""):
        return UNAVAILABLE, f"the MCP server answered with HTTP status {status}", math.inf
    return None  # a JSON-RPC error about the call, such as bad arguments
