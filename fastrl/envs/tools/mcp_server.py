"""The tools of an MCP server, through the official SDK."""

import contextlib
import functools
import json
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

from fastrl.envs.tools.connection import START_SECONDS, Connection
from fastrl.envs.tools.tool import Tool, ToolError
from fastrl.envs.tools.waiting import call_within


class MCP:
    """`server` is a URL (streamable HTTP) or a command (stdio), which gets the variables in `env`.

    All episodes share one session, and so whatever state the server keeps.
    """

    def __init__(self, server: str | Sequence[str], *, env: Mapping[str, str] | None = None) -> None:
        try:
            from mcp import Client, StdioServerParameters, stdio_client
        except ImportError as error:
            raise ValueError("MCP tools need version 2 of the SDK: pip install '.[mcp]'") from error

        @contextlib.asynccontextmanager
        async def connect() -> AsyncIterator[Any]:
            target: Any = server
            if not (isinstance(server, str) and server.startswith(("http://", "https://"))):
                command, *args = (shlex.split(server) if isinstance(server, str) else server) or [""]
                parameters = StdioServerParameters(command=command, args=args, env=dict(env or {}))
                target = stdio_client(parameters, sys.__stderr__ or sys.stderr)  # a notebook's is no file
            async with Client(target) as client:
                yield client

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
        return [
            Tool(t.name, t.description or "", t.input_schema, functools.partial(self._call, t.name))
            for page in pages
            for t in page.tools
        ]

    async def _call(self, name: str, /, **arguments: Any) -> str:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        client = await self._connection.get()
        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                self._connection.discard(client)
            raise ToolError(str(error)) from error
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text


def _as_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{getattr(block, 'uri', block.type)}]" if text is None else text
