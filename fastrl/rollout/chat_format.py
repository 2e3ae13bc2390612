"""A conversation as the text and the tokens that one model expects."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastrl.models.loading import Tokenizer
from fastrl.types import Message, Prompt

Tools = Sequence[Mapping[str, Any]]

TOOL_INSTRUCTIONS = (
    'To use a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call> and wait for its result. '
    "The tools are:"
)
_PROBE = "fastrlprobe"


class ChatFormat:
    """Without a chat template, messages are lines that begin "User:" and "Assistant:"."""

    def __init__(self, tokenizer: Tokenizer, use_template: bool = True) -> None:
        self.tokenizer = tokenizer
        self.templated = bool(use_template and tokenizer.chat_template)
        special = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        # Put before a text, a special token merges with nothing, and the text is no longer a beginning.
        self._anchor = next(
            (t.content for t in special.values() if not (t.rstrip or t.single_word or t.normalized)), ""
        )
        self.special_ids = set(special)
        self._special_text = re.compile("|".join(re.escape(t.content) for t in special.values()) or "(?!)")

    def render(self, context: Prompt, tools: Tools = ()) -> str:
        """Up to where the assistant speaks. A string is taken as already formatted."""
        if isinstance(context, str):
            return str(context)
        messages = [self._as_text(m) if m["role"] == "tool" else m for m in context]
        if not self._knows_tools:
            messages, tools = tools_in_words(messages, tools), ()
        if not self.templated:
            return "".join(map(_line, messages)) + "Assistant:"
        if messages and messages[0]["role"] == "system" and not self._knows_system:
            messages = _alternating([messages[0] | {"role": "user"}, *messages[1:]])
        elif self._alternates:
            messages = _alternating(messages)
        return self._apply(messages, tools, add_generation_prompt=True)

    def encode(self, text: str, follows: bool) -> list[int]:
        """`follows`: it continues other tokens, and so gets neither a start token nor a leading space."""
        text, tokenizer = text.encode(errors="replace").decode(), self.tokenizer
        if follows and self._anchor:
            return self._ids(self._anchor + text, False)[1:]
        started = follows or self.templated or text.startswith(tokenizer.bos_token or "\0")
        return self._ids(text, not started)

    def splits_special(self, text: str, at: int) -> bool:
        first = self._special_text.search(text)
        return bool(first and first.start() < at < first.end())

    @functools.cached_property
    def end_of_turn(self) -> list[int]:
        """The token with which the model should end a reply, if there is one."""
        if self.templated:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
            after = self.encode(self._apply(chat, ()).rpartition(_PROBE)[2], follows=True)
            if special := [token for token in after if token in self.special_ids]:
                return special[:1]
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        try:
            text = self.tokenizer.apply_chat_template(messages, [*tools] or None, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template rejects these messages: {error}") from error
        return str(text)

    @functools.cached_property
    def _knows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": parameters}}
        roles = ["user", "assistant", "tool", "assistant", "user"]
        chat = [{"role": role, "content": _PROBE if role == "tool" else "?"} for role in roles]
        chat[2]["name"] = "tool"
        # Some templates list tools, but take results only after calls in a structure of their own.
        return self._shows(chat[:1], [tool]) and self._shows(chat)

    @functools.cached_property
    def _knows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}])

    @functools.cached_property
    def _alternates(self) -> bool:
        user = {"role": "user", "content": _PROBE}
        return not self._shows([user, user])

    def _shows(self, messages: list[Message], tools: Tools = ()) -> bool:
        try:
            return self.templated and _PROBE in self._apply(messages, tools)
        except ValueError:
            return False

    def _as_text(self, message: Message) -> Message:
        """A web page that spells a special token must not end the turn, or speak as the user."""
        content = self._special_text.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", str(message["content"]))
        return message | {"content": content}


def _line(message: Message) -> str:
    space = "" if message["role"] == "assistant" else " "  # the model writes its own
    return f"{message['role'].capitalize()}:{space}{message['content']}\n"


def _alternating(messages: list[Message]) -> list[Message]:
    """For a template that insists on user, assistant, user: users are joined, and a silent one is added."""
    turns: list[Message] = []
    for message in [*messages, {"role": "assistant"}]:  # the reply to come
        last = turns[-1]["role"] if turns else "system"
        if message["role"] == last == "user":
            message = message | {"content": f"{turns.pop()['content']}\n\n{message['content']}"}
        elif message["role"] == "assistant" and last in ("system", "assistant"):
            turns.append({"role": "user", "content": ""})
        turns.append(message)
    return turns[:-1]


def tools_in_words(messages: list[Message], tools: Tools) -> list[Message]:
    """For a template with no tool format: tools go in the system prompt, and the user gives results."""
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            earlier = f"{plain.pop()['content']}\n" if plain and plain[-1]["role"] == "user" else ""
            message = {"role": "user", "content": earlier + result}
        plain.append(message)
    if tools:
        system = [plain.pop(0)["content"], ""] if plain and plain[0]["role"] == "system" else []
        schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        plain.insert(0, {"role": "system", "content": "\n".join([*system, TOOL_INSTRUCTIONS, *schemas])})
    return plain
