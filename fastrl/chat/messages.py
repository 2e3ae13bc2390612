"""Messages in one form: text as the content, and the same names for reasoning and for tool calls."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fastrl.chat.calls import Tools
from fastrl.chat.replies import THINK
from fastrl.chat.values import load_json
from fastrl.types import Message

_REASONING = ("reasoning_content", "thinking", "reasoning")
_SPOKEN = {"content", "tool_calls", "function_call", "refusal", *_REASONING}
_MEDIA = ("audio", "images")


def standard_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies of the messages, in which each call has an id and each result names its call."""
    result: list[Message] = []
    numbers, waiting = itertools.count(1), list[Message]()
    for index, given in enumerate(messages):
        try:
            message = _standard(given)
        except ValueError as error:
            raise ValueError(f"message {index} {error}") from None
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                call.setdefault("id", f"call{next(numbers):05}")  # Mistral insists on nine characters
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        result.append(message)
    return result


def standard_tools(tools: Tools) -> list[dict[str, Any]]:
    return [dict(tool) if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def continued(begun: Message, text: str) -> Message:
    """A reply that a prompt began, with the text that followed."""
    content = begun.get("content") or ""
    if not content and (reasoning := begun.get("reasoning_content")):
        begun, content = {"role": "assistant"}, THINK.opener + reasoning
    if THINK.split(content).unfinished:
        text = text.removeprefix(THINK.opener)  # which marks text that is all reasoning
    return begun | {"content": content + text}


def with_reasoning_inline(message: Message) -> Message:
    """The message with its reasoning at the start of its content, for a reader of plain text."""
    if not any(message.get(key) for key in _REASONING):
        return message
    standard = _standard(message)
    standard["content"] = THINK.around(standard.pop("reasoning_content")) + standard["content"]
    return standard


def _standard(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str) or not _SPOKEN & {*given}:
        raise ValueError(f"must have a 'role' and a 'content', but is {given!r:.80}")
    message = {key: value for key, value in given.items() if value is not None}
    if media := [key for key in _MEDIA if message.get(key)]:
        raise ValueError(f"has the field {media[0]!r}, and only text can be used")
    content, thoughts = _texts(message.get("content", ""))
    fields = [message.pop(key, None) for key in _REASONING]
    reasoning = "".join(thoughts) or next(filter(None, fields), "")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if (reasoning or calls) and message["role"] != "assistant":
        field = "tool_calls" if calls else "reasoning_content"
        raise ValueError(f"has the field {field!r}, which the role {message['role']!r} cannot have")
    message["content"] = content or str(message.pop("refusal", ""))
    if reasoning:
        message["reasoning_content"] = str(reasoning)
    if calls:
        message["tool_calls"] = [
            _call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])
        ]
    return message


def _texts(content: Any) -> tuple[str, list[str]]:
    """The content as text, and the reasoning among its parts."""
    if not isinstance(content, list | tuple):
        return str(content), []
    texts, thoughts = [], []
    for part in content:
        if not isinstance(part, Mapping):
            texts.append(str(part))
        elif part.get("type") in _REASONING:
            thoughts.append(str(part.get(part["type"]) or part.get("text") or ""))
        elif isinstance(text := part.get("text", part.get("refusal")), str):
            texts.append(text)
        else:
            raise ValueError(f"has a part of the type {part.get('type')!r}, and only text can be used")
    return "".join(texts), thoughts


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"has the tool call {call!r:.60}, and a tool call must have a name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        try:
            arguments = load_json(arguments.strip() or "{}")
        except ValueError as error:
            raise ValueError(f"calls {function['name']!r} with arguments that are {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"calls {function['name']!r} with {arguments!r:.60}; arguments must be an object")
    named = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return named | ({"id": call["id"]} if call.get("id") else {})
