"""Tools as a command line or a config file names them."""

import inspect

from fastrl.envs.tools.browser import Browser
from fastrl.envs.tools.calculator import calculator
from fastrl.envs.tools.in_worker import tools_in_worker
from fastrl.envs.tools.mcp_server import MCP
from fastrl.envs.tools.python import Python
from fastrl.envs.tools.search import Search
from fastrl.envs.tools.toolbox import Toolbox, ToolLike
from fastrl.user_code.importing import import_object, is_import_path

FORMS = "calculator, python, python:unisolated, search:PATH, browser:HOST,HOST, mcp:COMMAND, mcp:URL"


def by_name(spec: str) -> list[ToolLike]:
    """The tools that `spec` stands for. Call it once a run: all episodes share the result."""
    kind, _, argument = spec.partition(":")
    if spec == "calculator":
        return [calculator]
    if spec in ("python", "python:unisolated"):
        return [Python(isolated=not argument)]
    if kind == "search" and argument:
        return [Search(argument)]
    if kind == "browser" and argument:
        return [Browser(argument.split(","))]
    if kind == "mcp" and argument:
        return [MCP(argument)]
    if kind == "python" or not is_import_path(spec):
        raise ValueError(
            f"tool {spec!r} is unknown; choose from {FORMS}, file.py:function or module:function"
        )
    if remote := tools_in_worker(spec):
        return [*remote]
    found = import_object(spec, "tool")
    if inspect.isclass(found):
        raise ValueError(f"tool {spec!r} is a class; name a function, an instance or a list of them")
    tools = list(found) if isinstance(found, list | tuple) else [found]
    try:
        Toolbox(tools).close()  # now, and not once in every episode
    except TypeError as error:
        raise ValueError(f"tool {spec!r}: {error}") from error
    return tools
