"""Tool calls and tool schemas in any of their spellings, as OpenAI's."""

import json
from typing import Any

from fastrl.data.literals import parse_literal


def read_calls(where: str, calls: Any) -> list[dict[str, Any]]:
    """Each call as {"type": "function", "function": {"name": ..., "arguments": ...}}, with its id if any."""
    return [_call(where, call) for call in _objects(where, calls, "the tool calls")]


def read_tools(where: str, tools: Any) -> list[dict[str, Any]]:
    """Each schema as {"type": "function", "function": {"name": ..., ...}}."""
    schemas = []
    for tool in _objects(where, tools, "the tools"):
        function = _function(where, tool, "each tool must be a JSON schema with a name")
        if function is tool:
            tool, function = {"type": "function"}, {k: v for k, v in tool.items() if k != "type"}
        if isinstance(
            parameters := function.get("parameters"), str
        ):  # as Parquet files avoid Arrow's padding
            function = function | {"parameters": parse_literal(where, parameters or "{}", "the parameters")}
        schemas.append(tool | {"function": function})
    return schemas


def _objects(where: str, cell: Any, what: str) -> list[Any]:
    def parsed(value: Any) -> Any:
        return parse_literal(where, value, what) if isinstance(value, str) and value.strip() else value

    items = parsed(cell)
    if items is None or (isinstance(items, str) and not items.strip()):
        return []
    return [parsed(item) for item in items] if isinstance(items, list) else [items]


def _function(where: str, item: Any, rule: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"{where}: {rule}, unlike {item!r:.60}")
    return function


def _call(where: str, call: Any) -> dict[str, Any]:
    function = _function(where, call, "a tool call must have a name")
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments: Any = next((value for value in given if value not in (None, "")), {})
    values = parse_literal(where, arguments, "the arguments") if isinstance(arguments, str) else arguments
    if not isinstance(values, dict):
        raise ValueError(
            f"{where}: the arguments of {function['name']} must be an object, not {values!r:.60}"
        )
    if function is not call and "arguments" in function and _is_json_of(function["arguments"], values):
        return call | {"type": "function"}
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": values}}


def _is_json_of(arguments: Any, values: dict[str, Any]) -> bool:
    """OpenAI's own files hold the arguments as JSON text, which the chat layer reads."""
    try:
        return bool((json.loads(arguments) if isinstance(arguments, str) else arguments) == values)
    except ValueError:
        return False
