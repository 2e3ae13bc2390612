"""Tools that a model calls from its text: your own functions, and the built-in ones."""

from fastrl.envs.tools.calculator import calculator
from fastrl.envs.tools.tool import Tool, ToolError, ToolSet, tool
from fastrl.envs.tools.toolbox import Toolbox, ToolResult

__all__ = ["Tool", "ToolError", "ToolResult", "ToolSet", "Toolbox", "calculator", "tool"]
