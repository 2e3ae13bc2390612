"""Chat messages in any of their spellings, as the one form that the chat layer takes: OpenAI's."""

import json
import re
import unicodedata
from typing import Any

from fastrl.data.cells import as_flag
from fastrl.data.limits import check_depth
from fastrl.data.literals import parse_literal
from fastrl.data.tool_calls import read_calls
from fastrl.types import Message

_CALL = "function_call"  # ShareGPT gives a call a turn of its own
_SPELLINGS = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"),
    "tool": ("observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
    _CALL: ("tool_call",),
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MARKS = ("weight", "train", "training", "loss", "loss_mask")  # OpenAI's, Axolotl's and ms-swift's
_KNOWN = {"name", "tool_calls", "tool_call_id", "function_call", "prefix", *_REASONING, *_MARKS}

_BEGINS = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from["']: ?["'](?:human|gpt|system))["']""")
_OBJECTS = re.compile(r"""\s*(?:\[\s*["']?)?\{\s*\\?["']""")
_SPEAKER = re.compile(
    rf"""["'](?:role|from)\\?["']\s*:\s*(?:array\()?\[?\\?["'](?i:{"|".join(_ROLES)})\\?["']"""
)
_SAYING = re.compile(r"""["'](?:content|value|parts|tool_calls)\\?["']\s*:""")


def is_chat(cell: Any) -> bool:
    """Whether a cell holds messages, as objects or written out as text."""
    if not isinstance(cell, str):
        return isinstance(cell, list) or (isinstance(cell, dict) and bool(cell.keys() & {"role", "from"}))
    if not _OBJECTS.match(cell):
        return False
    is_whole = cell.rstrip().endswith(("]", "}"))
    return bool(_BEGINS.match(cell) or (is_whole and _SPEAKER.search(cell) and _SAYING.search(cell)))


def read_messages(source: str, cell: Any) -> list[Message]:
    if isinstance(cell, str):
        cell = parse_literal(source, cell, "the chat messages")
    if isinstance(cell, dict):
        cell = _from_object(cell)
    if not isinstance(cell, list):
        raise ValueError(f"{source}: chat messages must be a list, not {cell!r:.60}")
    check_depth(source, cell)
    messages: list[Message] = []
    for number, item in enumerate(cell, 1):
        message = _message(f"{source}: message {number}", item)
        is_call, last = message["role"] == _CALL, messages[-1] if messages else {}
        if is_call:
            message["role"] = "assistant"
        # What the assistant says and the calls that follow it are one turn.
        if is_call and last.get("role") == "assistant" and _can_join(last, message):
            last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    if messages and messages[-1]["role"] not in _SPELLINGS:  # it may be the answer, or a part of the prompt
        raise ValueError(
            f"{source}: the last message has the role {messages[-1]['role']!r:.40}; "
            "name it user, assistant, system or tool"
        )
    return messages


def is_learnt(message: Message) -> bool:
    """Whether it is the assistant's, and not marked as only context."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def check_text(source: str, what: str, text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise ValueError(f"{source}: {what} holds half a character, {half[0]!a}")
    return text


def _from_object(cell: dict[str, Any]) -> Any:
    """One message, an object around the messages, or a list for each field, as `datasets` had them."""
    if "messages" in cell:
        return cell["messages"]
    lengths = {len(field) if isinstance(field, list) else None for field in cell.values()}
    if len(lengths) == 1 and None not in lengths:
        return [dict(zip(cell, fields, strict=True)) for fields in zip(*cell.values(), strict=True)]
    return [cell]


def _can_join(turn: Message, call: Message) -> bool:
    return is_learnt(turn) == is_learnt(call) and call.keys() <= {"role", "content", "tool_calls", "weight"}


def _message(where: str, item: Any) -> Message:
    if isinstance(item, str) and item.lstrip().startswith("{"):  # Arrow's JSON type
        item = parse_literal(where, item, "the fields")
    # Parquet gives every message every key, and chat templates test for keys, not for None.
    fields = (
        {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    )
    if "role" not in fields and "from" in fields and fields.keys() & {"value", "content", "tool_calls"}:
        said = fields.get("value", fields.get("content"))
        fields = {"role": fields["from"], "content": said} | {k: v for k, v in fields.items() if k in _KNOWN}
    if not isinstance(fields.get("role"), str) or not fields["role"].strip():
        raise ValueError(f'{where} must look like {{"role": "user", "content": "..."}}, not {item!r:.60}')
    role = unicodedata.normalize("NFKC", fields["role"]).strip().lower().rstrip(".:")
    fields["role"] = role = _ROLES.get(role.replace("-", "_"), role)

    calls = fields.pop("function_call", None)
    calls = fields.get("tool_calls") or calls
    if role == _CALL:
        calls, fields["content"] = calls or _after_thinking(fields), ""
    if calls := read_calls(where, calls):
        if role not in ("assistant", _CALL):
            raise ValueError(f"{where} has tool calls, but its role is {role!r:.40}")
        fields["tool_calls"] = calls
    elif role == _CALL:
        raise ValueError(f"{where} is a tool call with nothing in it")
    else:
        fields.pop("tool_calls", None)
    _read_content(where, fields)
    _read_mark(where, fields)
    return fields


def _after_thinking(fields: Message) -> Any:
    """LLaMA-Factory writes the reasoning before the call's JSON."""
    said = fields.get("content")
    if isinstance(said, str) and said.lstrip().startswith("<think>") and "</think>" in said:
        reasoning, _, said = said.lstrip().removeprefix("<think>").partition("</think>")
        fields["reasoning_content"] = reasoning.strip()
    return said


def _read_content(where: str, fields: Message) -> None:
    """Leaves text in `content`, and any reasoning in `reasoning_content`."""
    thoughts = [fields.pop(key) for key in _REASONING[1:] if isinstance(fields.get(key), str)]
    if not isinstance(given := fields.get("reasoning_content", ""), str):
        raise ValueError(f"{where} must have text as its reasoning_content, not {given!r:.60}")
    thoughts = [given] * bool(given) + thoughts
    content: Any = fields.get("content")
    if content is None:
        content = fields.pop(
            "parts", fields.pop("refusal", "" if thoughts or "tool_calls" in fields else None)
        )
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if fields["role"] == "tool" and isinstance(content, dict | list | int | float):
        parts: Any = content if is_parts else []
        is_parts = bool(parts) and all(part.get("type") == "text" for part in parts)
        content = content if is_parts else json.dumps(content, ensure_ascii=False, default=str)
    if is_parts:
        texts: list[str] = []
        for part in content:
            kind = part.get("type")
            text = part.get(kind) if kind in (*_REASONING, "refusal") else None
            text = part.get("text") if text is None else text
            if not isinstance(text, str):
                raise ValueError(f"{where} must have text as its content, not {kind or part!r:.60}")
            (thoughts if kind in _REASONING else texts).append(text)
        content = "".join(texts)
    if not isinstance(content, str):
        raise ValueError(f"{where} must have text as its content, not {content!r:.60}")
    fields["content"] = check_text(where, "the content", content)
    if reasoning := "\n".join(dict.fromkeys(filter(None, thoughts))):
        fields["reasoning_content"] = check_text(where, "the reasoning", reasoning)


def _read_mark(where: str, fields: Message) -> None:
    """Leaves `weight: 0` on an assistant's turn that is not to be learnt."""
    is_assistant = fields["role"] in ("assistant", _CALL)
    for key in [key for key in _MARKS if key in fields]:
        mark = fields[key] if key == "weight" else fields.pop(key)
        if is_assistant and (flag := as_flag(mark)) is None:
            raise ValueError(f"{where} has the {key} {mark!r:.40}; a turn is either learnt (1) or not (0)")
        if is_assistant and (key == "weight" or not flag):
            fields["weight"] = int(bool(flag))
