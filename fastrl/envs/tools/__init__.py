"""Tools that a model calls from its text: your own functions, and the built-in ones."""

from fastrl.envs.tools.browser import Browser
from fastrl.envs.tools.calculator import calculator
from fastrl.envs.tools.mcp_server import MCP
from fastrl.envs.tools.names import by_name
from fastrl.envs.tools.python import Python
from fastrl.envs.tools.search import Search
from fastrl.envs.tools.tool import Tool, ToolError, tool
from fastrl.envs.tools.toolbox import Toolbox, ToolResult

__all__ = [
    "MCP",
    "Browser",
    "Python",
    "Search",
    "Tool",
    "ToolError",
    "ToolResult",
    "Toolbox",
    "by_name",
    "calculator",
    "tool",
]
