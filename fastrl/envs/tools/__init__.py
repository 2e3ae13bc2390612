"""Tools that a model calls from its text: your own functions, and the built-in ones.

Make the built-in ones once in each process, and give them to every toolbox. To share something costly of your
own, write a tool set: an object whose `episode()` is a context manager that yields one episode's tools.
"""

from fastrl.envs.tools.browser import Browser
from fastrl.envs.tools.calculator import calculator
from fastrl.envs.tools.mcp_server import MCP
from fastrl.envs.tools.names import by_name
from fastrl.envs.tools.python import Python
from fastrl.envs.tools.search import Search
from fastrl.envs.tools.tool import Tool, ToolError, tool
from fastrl.envs.tools.toolbox import Toolbox, ToolResult
from fastrl.user_code.outages import Outage

__all__ = [
    "MCP",
    "Browser",
    "Outage",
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
