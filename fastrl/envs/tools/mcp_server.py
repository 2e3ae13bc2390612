"""The tools of an MCP server, through the official SDK."""

import contextlib
import functools
import json
import math
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

from fastrl.envs.tools.connection import START_SECONDS, Connection
from fastrl.envs.tools.tool import Tool, ToolError
from fastrl.envs.tools.waiting import call_within
from fastrl.user_code.outages import Outage


class MCP:
    """`server` is a URL (streamable HTTP) or a command (stdio), which gets the variables in `env`.

    All episodes share one session, and so whatever state the server keeps.
    """

    def __init__(self, server: str | Sequence[str], *, env: Mapping[str, str] | None = None) -> None:
        try:
            from mcp import Client, StdioServerParameters, stdio_client
            from mcp.client.streamable_http import streamable_http_client

            from fastrl.envs.tools import mcp_http
        except ImportError as error:
            raise ValueError("MCP tools need version 2 of the SDK: pip install '.[mcp]'") from error

        @contextlib.asynccontextmanager
        async def connect() -> AsyncIterator[Any]:
            async with contextlib.AsyncExitStack() as stack:
                if isinstance(server, str) and server.startswith(("http://", "https://")):
                    http = await stack.enter_async_context(mcp_http.Client())
                    transport: Any = streamable_http_client(server, http_client=http)
                else:
                    command, *args = (shlex.split(server) if isinstance(server, str) else server) or [""]
                    parameters = StdioServerParameters(command=command, args=args, env=dict(env or {}))
                    errors = sys.__stderr__ or sys.stderr  # a notebook's is no file
                    transport = stdio_client(parameters, errors)
                yield await stack.enter_async_context(Client(transport))

        self._expired: Any = None  # the last client whose session the server has ended
        self._connection = Connection(f"the MCP server {server!r}", connect)
        try:
            self._tools: list[Tool] = call_within(START_SECONDS, self._list)
        except Exception as error:
            self.close()
            raise ValueError(f"the MCP server {server!r} did not list its tools: {error}") from error

    def episode(self) -> contextlib.AbstractContextManager[list[Tool]]:
        return contextlib.nullcontext(self._tools)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _list(self) -> list[Tool]:
        client = await self._connection.get()
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        tools = []
        for listed in (one for page in pages for one in page.tools):
            hints = listed.annotations
            repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
            call = functools.partial(self._call, listed.name, repeatable)
            tools.append(
                Tool(listed.name, listed.description or "", listed.input_schema, call, probe=self._probe)
            )
        return tools

    async def _probe(self) -> None:
        client = await self._connection.get()
        await client.session.list_tools()  # the client's own method may answer from a cache

    async def _ask(
        self, name: str, repeatable: bool, arguments: dict[str, Any], renewed: bool = False
    ) -> Any:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        from fastrl.envs.tools.mcp_http import EXPIRED, INTERRUPTED, UNAVAILABLE

        client = await self._connection.get()
        try:
            return await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == EXPIRED:
                self._expired = client
            if error.code in (EXPIRED, CONNECTION_CLOSED):
                self._connection.discard(client)
                # Closing it cuts off other episodes' calls, which were refused too.
                if client is self._expired:
                    if renewed:
                        raise Outage("the MCP server ends every session") from error
                    return await self._ask(name, repeatable, arguments, renewed=True)
            if error.code == UNAVAILABLE:
                raise Outage(str(error), float(error.data)) from error
            if error.code in (INTERRUPTED, CONNECTION_CLOSED):  # it may have been carried out
                message = f"the connection to the MCP server was lost: {error}"
                raise Outage(message, 0 if repeatable else math.inf) from error
            raise ToolError(str(error)) from error

    async def _call(self, name: str, repeatable: bool, /, **arguments: Any) -> str:
        result = await self._ask(name, repeatable, arguments)
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text


def _as_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{getattr(block, 'uri', block.type)}]" if text is None else text
