"""Reads sampled tokens as a message: whole once they have ended, and piece by piece before that."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastrl.chat import ChatFormat, Tools
from fastrl.chat.calls import OPENINGS
from fastrl.engine import Completion, SamplingParams
from fastrl.serve.requests import ChatRequest, Request
from fastrl.serve.text import UNFINISHED, Vocabulary
from fastrl.types import Message

_TEXTS = ("reasoning_content", "content")
_REREAD = 64  # a draft is read again when it has grown by one part in this many, so that the work is linear
_OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
_MAYBE_CALL = re.compile(r'\{\s*+(?:"|\Z)|<(?![\s\d=])|functools')
_LAST_TAG = re.compile(r"<[^<>\s]{0,64}+>?\s*+\Z")


@dataclass(frozen=True)
class Reader:
    """For the replies to one prompt. Without `chat`, a reply is all content."""

    request: Request
    params: SamplingParams
    vocabulary: Vocabulary
    chat: ChatFormat | None
    prompt: str
    opening: str = ""  # the reply's start, which was written for the model

    @property
    def tools(self) -> Tools:
        request = self.request
        return request.tools if isinstance(request, ChatRequest) and request.tool_choice != "none" else ()

    def message(self, completion: Completion, choice: int) -> Message:
        ids = completion.token_ids
        stopped = completion.finish_reason == "stop"
        stops = self.params.stop if stopped else ()
        whole = self.text(ids) if stops else ""
        by_string = any(stop in whole for stop in stops)
        # The parser knows the template's own end of a turn, which tells it that nothing was cut off.
        by_token = stopped and (ids[-1] in self.params.stop_token_ids or not by_string)
        is_known = self.chat is not None and self.chat.writes(ids[-1])
        text = self.text(ids[:-1] if by_token and not is_known else ids)
        end = min((text.index(stop) for stop in self.params.stop if stop in text), default=len(text))
        message = self.parse(text[:end], self.tools)
        if calls := message.get("tool_calls"):
            # Some templates show a call's id, so it follows from the seed. Mistral's wants nine characters.
            name = repr((self.params.seed, self.prompt, choice))
            for index, call in enumerate(calls):
                call["id"] = hashlib.sha256(f"{name}{index}".encode()).hexdigest()[:9]
        return message

    def draft(self) -> "Draft":
        return Draft(self)

    def text(self, ids: Sequence[int]) -> str:
        """With special tokens."""
        continues = (
            self.chat is None or self.opening or getattr(self.request, "continue_final_message", False)
        )
        return self.vocabulary.continuation(ids) if continues else self.vocabulary.decode(ids)

    def parse(self, text: str, tools: Tools) -> Message:
        if self.chat is None:
            return {"role": "assistant", "content": self.vocabulary.without_special(text)}
        message = self.chat.parse(self.opening + text, self.prompt, tools).message()
        if self.tools:  # a stream cannot know whether a call will follow, so both cases must read alike
            message["content"] = self.vocabulary.without_special(message["content"]).strip()
        return message


class Draft:
    """A reply in the making. It gives out only text that no later token can take back."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._marks = (*reader.params.stop, *(reader.chat.markers if reader.chat else ()))
        self._ids: list[int] = []
        self._read = 0
        self._given = dict.fromkeys(_TEXTS, "")

    def extend(self, ids: Sequence[int]) -> Message:
        """The text that these further tokens have settled."""
        reader = self._reader
        self._ids += ids
        if reader.opening or len(self._ids) - self._read < self._read // _REREAD:
            return {}
        self._read = len(self._ids)
        text = _before_any(reader.text(self._ids).rstrip(UNFINISHED), self._marks)
        if reader.chat is None:
            return self._new(reader.parse(text, ()))
        text = _before(_LAST_TAG, _before(_OPENING, text) if reader.tools else text)
        message = reader.parse(reader.chat.before_header(text, reader.prompt), ())
        if reader.tools:
            message["content"] = _before(_MAYBE_CALL, message["content"])
        return self._new({name: message.get(name, "").rstrip() for name in _TEXTS})

    def rest(self, message: Message) -> Message:
        """What has not been given out of the finished message."""
        return message | {
            name: _after(text, self._given[name]) for name in _TEXTS if (text := message.get(name))
        }

    def _new(self, texts: Message) -> Message:
        new = {}
        for name, given in self._given.items():
            if (text := texts.get(name, "")).startswith(given):
                new[name], self._given[name] = text[len(given) :], text
        return new


def _after(text: str, start: str) -> str:
    """From where the two first differ."""
    differences = (at for at, (a, b) in enumerate(zip(text, start, strict=False)) if a != b)
    return text[next(differences, len(start)) :]


def _before(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.search(text)
    return text[: found.start()] if found else text


def _before_any(text: str, marks: Iterable[str]) -> str:
    """Without the longest end that may be the start of one of the marks."""
    end = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1))
        while 0 <= at < end and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1)
        end = min(end, at) if at >= 0 else end
    return text[:end]
