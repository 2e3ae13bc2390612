"""Prompts and answers, each a string or chat messages, in the form that a judge needs."""

import json
from collections.abc import Mapping

from fastrl.types import Message, Prompt

Answer = str | list[Message]  # one reply, or the rest of a conversation after the prompt


def as_messages(part: Prompt | Answer, role: str) -> list[Message]:
    """`role` is who says it if it is a string."""
    if isinstance(part, str):
        return [{"role": role, "content": part}]
    if not isinstance(part, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in part):
        raise ValueError(f"expected a string or a list of messages that each have a role, not {part!r:.80}")
    return list(part)


def same(a: Answer, b: Answer) -> bool:
    return as_messages(a, "assistant") == as_messages(b, "assistant")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(
            part.get("text", "") if isinstance(part, Mapping) else str(part) for part in content
        )
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or []]
    return "\n".join(filter(None, [str(content), *calls]))


def transcript(messages: list[Message]) -> str:
    return "\n".join(f"{str(message['role']).capitalize()}: {text_of(message)}" for message in messages)
