"""A reply taken apart into its reasoning, its content and its tool calls."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fastrl.chat.calls import Call, Malformed
from fastrl.types import Message


@dataclass(frozen=True)
class Reply:
    content: str  # a malformed call stays in it
    reasoning: str | None = None  # None: the reply has no reasoning block
    calls: list[Call | Malformed] = field(default_factory=list)

    def message(self) -> Message:
        """The reply as a message in OpenAI's form, but with each call's arguments as a dict."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := [call for call in self.calls if isinstance(call, Call)]:
            message["tool_calls"] = [tool_call(call) for call in calls]
        return message


def tool_call(call: Call) -> Message:
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Parts(NamedTuple):
    reasoning: str | None
    rest: str  # the content, with the calls in it
    unfinished: bool = False  # the reasoning was cut off

    def __str__(self) -> str:
        """The one form in which environments and reward functions see the replies of every family."""
        if self.reasoning is None:
            return self.rest
        reasoning = self.reasoning.replace(THINK.closer, "</ think>")
        return THINK.opener + reasoning if self.unfinished else THINK.around(reasoning) + self.rest


class Block(NamedTuple):
    """The marks around reasoning."""

    opener: str
    closer: str
    gap: str = "\n"

    def around(self, reasoning: str) -> str:
        return f"{self.opener}{self.gap}{reasoning}{self.gap}{self.closer}{self.gap * 2}"

    def split(self, text: str, opened: bool = False) -> Parts:
        """`opened` says that the prompt has opened the block. One that comes after content is content."""
        begun = text.lstrip()
        if begun.startswith(self.opener):
            text = begun.removeprefix(self.opener)
        elif not (opened or begun.startswith(self.closer)):
            return Parts(None, text)
        reasoning, closer, rest = text.partition(self.closer)
        return Parts(reasoning.strip("\n"), rest.lstrip("\n"), unfinished=not closer)


THINK = Block("<think>", "</think>")


class Channels(NamedTuple):
    """A turn made of several messages, each with a header that says whom it is for."""

    start: str  # of each message but the first, whose start is in the prompt
    body: re.Pattern[str]  # matches the end of a header
    ends: tuple[str, ...]

    def split(self, text: str, prompt: str = "") -> Parts:
        if self.start in prompt and (begun := self.body.search(last := prompt.rpartition(self.start)[2])):
            text = last[: begun.end()] + text
        thoughts, said, thinking = list[str](), list[str](), False
        for message in text.split(self.start):
            for end in self.ends:
                message = message.removesuffix(end)
            mark = self.body.search(message)
            if not mark and not _HEADER.match(message):
                said.append(message)
                continue
            header, body = (message[: mark.end()], message[mark.end() :]) if mark else (message, "")
            thinking = bool(_TO_SELF.search(header))
            if function := _TO_FUNCTION.search(header):
                said.append(f'<tool_call>{{"name": "{function[1]}", "arguments": {body}}}</tool_call>')
            elif "invoke_tool" in header:
                said.append(f"<tool_call>{body}</tool_call>")
            else:
                (thoughts if thinking else said).append(body)
        rest = "\n".join(filter(None, said))
        return Parts("\n".join(thoughts) if thoughts else None, rest, unfinished=thinking and not rest)


_HEADER = re.compile(r"<\|channel\|>| to=")
_TO_SELF = re.compile(r"<\|channel\|>analysis|to=self\b|<\|content_thinking\|>")
_TO_FUNCTION = re.compile(r"to=functions\.([\w.-]++)")  # before the channel or after it
CHANNELS = (
    Channels("<|start|>assistant", re.compile(r"<\|message\|>"), ("<|end|>", "<|eom|>", "<|call|>")),
    Channels("<|message_model|>", re.compile(r"<\|content_\w++\|>"), ("<|end_message|>",)),
)
