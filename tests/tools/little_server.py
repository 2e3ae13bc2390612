"""An MCP server for the tests."""

import asyncio
import os

from mcp.server.mcpserver import MCPServer

server = MCPServer("little", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
async def wait(name: str) -> str:
    await asyncio.sleep(999)
    return name


@server.tool()
def process_id() -> int:
    return os.getpid()


if __name__ == "__main__":
    server.run()
