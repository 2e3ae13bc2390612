"""Chat messages in a cell: finding, checking and splitting them."""

import ast
import json
import re
from typing import Any

from fastrl.envs.data.tables import check_depth
from fastrl.types import Message

_SERIALISED = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from["']: ?["'](?:human|gpt|system))["']""")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "observation": "tool",
}


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and _SERIALISED.match(cell) is not None)


def read_messages(source: str, cell: Any) -> list[Message]:
    if isinstance(cell, str):
        cell = parse_list(source, cell)
    if not isinstance(cell, list):
        raise ValueError(f"{source}: chat messages must be a list, not {cell!r:.60}")
    check_depth(source, cell)
    return [_message(f"{source}: message {number}", item) for number, item in enumerate(cell, 1)]


def split_chat(source: str, cell: Any) -> tuple[list[Message], str | None]:
    """The messages that the model is to continue, and the reply that followed them, if any."""
    messages = read_messages(source, cell)
    reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise ValueError(f"{source}: the prompt is empty: no user message has any text")
    return messages, reply


def parse_list(source: str, text: str, what: str = "the chat messages") -> Any:
    try:
        # pandas writes a list into a CSV cell in Python's notation.
        is_python = re.match(r"\s*\[[\s\[{]*'", text)
        return ast.literal_eval(text.strip()) if is_python else json.loads(text, strict=False)
    except (RecursionError, MemoryError):
        raise ValueError(f"{source}: {what} are nested too deeply") from None
    except (ValueError, SyntaxError, TypeError) as error:
        raise ValueError(f"{source}: {what} are not valid JSON: {error}") from None


def _message(where: str, item: Any) -> Message:
    if (
        isinstance(item, dict)
        and "role" not in item
        and "value" in item
        and isinstance(item.get("from"), str)
    ):
        # ShareGPT's spelling
        item = {"role": _ROLES.get(item["from"].strip().lower(), item["from"]), "content": item["value"]}
    if not isinstance(item, dict) or not isinstance(item.get("role"), str) or not item["role"].strip():
        raise ValueError(f'{where} must look like {{"role": "user", "content": "..."}}, not {item!r:.60}')
    content = item.get("content")
    if content is None and item.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
    if not isinstance(content, str):
        raise ValueError(f"{where} must have text as its content, not {content!r:.60}")
    # Parquet gives every message every key, and chat templates test for keys, not for None.
    rest = {key: value for key, value in item.items() if value is not None}
    return rest | {"role": item["role"].strip().lower(), "content": content}
