"""A chat template, and what it can show. That is found by rendering small conversations with it."""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from fastrl.chat.calls import Call, Tools, parse_calls
from fastrl.chat.replies import CHANNELS, THINK, Block, Channels, tool_call
from fastrl.types import Message

Tokenizer = Any

# Words that no template writes by itself.
ASKED, SAID, THOUGHT, OTHER, TOOL, VALUE, RESULT, ABOUT = (f"fastrl{letter}probe" for letter in "qstonvra")
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": SAID}
CALL = Call(TOOL, {"key": VALUE})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": ABOUT, "parameters": _PARAMETERS}}]
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call(CALL) | {"id": "call00001"}]}
RETURNED: Message = {"role": "tool", "name": TOOL, "tool_call_id": "call00001", "content": RESULT}

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
LIST_MARK = "<|tool_call|>"  # before a JSON list of calls
_THINKING = {"reasoning_content": THOUGHT}
_GEMMA = Block("<|channel>thought", "<channel|>")


class Template:
    """Without a template, messages are lines that begin "User:" and "Assistant:"."""

    def __init__(self, tokenizer: Tokenizer, use_template: bool, options: dict[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.source = (use_template and getattr(tokenizer, "chat_template", None)) or ""
        self._known: dict[tuple[Any, ...], bool] = {}

    def apply(self, messages: Sequence[Message], tools: Tools = (), reply: bool = False) -> str:
        """The template's own text for these messages. With `reply`, it goes on to where a reply begins."""
        calls = any("tool_calls" in message for message in messages)
        return self._apply(messages, tools, reply, self._takes_parts, calls and self._takes_json)

    def attempt(self, *messages: Message, tools: Tools = (), reply: bool = False) -> str:
        """Like `apply`, but empty if the template rejects the messages."""
        try:
            return self.apply(messages, tools, reply)
        except ValueError:
            return ""

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Tools,
        reply: bool,
        parts: bool,
        as_json: bool,
        **options: Any,
    ) -> str:
        if not self.source:
            return "".join(map(_line, messages)) + "Assistant:" * reply
        spelt = [_spelt(message, parts, as_json) for message in messages]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    spelt,
                    tools=[*tools] or None,
                    chat_template=self.source if isinstance(self.source, str) else None,
                    add_generation_prompt=reply,
                    tokenize=False,
                    **self.options | options,
                )
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template rejects these messages: {error}") from error

    def _tried(self, messages: list[Message], parts: bool, as_json: bool = False, **options: Any) -> str:
        try:
            return self._apply(
                messages, TOOLS * ("tool_calls" in messages[-1]), False, parts, as_json, **options
            )
        except ValueError:
            return ""

    def _shows(self, *messages: Message, words: Sequence[str], tools: Tools = ()) -> bool:
        text = self.attempt(*messages, tools=tools)
        return bool(text) and all(word in text for word in words)

    # Roles

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Some templates for models with images read content only as a list of parts."""
        return ASKED not in self._tried([QUESTION], False) and ASKED in self._tried([QUESTION], True)

    def shows_role(self, role: str, after: str = "nothing", before_reply: bool = False) -> bool:
        """`after` is the role of the message before it, or "opening" where only a system prompt is."""
        if (key := (role, after, before_reply)) not in self._known:
            system = [{"role": "system", "content": THOUGHT}] * (role in ("system", "developer"))
            turns = {"assistant": [ANSWER], "tool": [CALLING, RETURNED], "user": []}.get(after, system)
            earlier = {"nothing": [], "opening": system}.get(after, [*system, QUESTION, *turns])
            chat = [*earlier, {"role": role, "content": OTHER}, ANSWER if before_reply else QUESTION]
            self._known[key] = self._shows(*chat, words=[message["content"] for message in chat])
        return self._known[key]

    @functools.cached_property
    def alternates(self) -> bool:
        """Whether the user and the assistant must take turns."""
        return not self._shows(QUESTION, QUESTION | {"content": OTHER}, words=[ASKED, OTHER])

    @functools.cached_property
    def needs_user(self) -> bool:
        return not self._shows(ANSWER, words=[SAID])

    @functools.cached_property
    def lets_assistant_begin(self) -> bool:
        return self._shows(ANSWER, QUESTION, words=[SAID, ASKED])

    @functools.cached_property
    def lets_assistant_go_on(self) -> bool:
        """Whether a reply can follow a reply, as a turn of its own."""
        prompt, both = self.attempt(QUESTION, ANSWER, reply=True), self.attempt(QUESTION, ANSWER, ANSWER)
        header = self.attempt(QUESTION, ANSWER, QUESTION).partition(ASKED)[2].partition(SAID)[0]
        return both.count(SAID) == 2 and SAID in prompt and header[-4:] in both.split(SAID)[1]

    @functools.cached_property
    def takes_empty_replies(self) -> bool:
        return self._shows(QUESTION, ANSWER | {"content": ""}, QUESTION, words=[])

    @functools.cached_property
    def shows_names(self) -> bool:
        return self._shows(QUESTION | {"name": OTHER}, words=[OTHER])

    @functools.cached_property
    def cue(self) -> str:
        """What comes between a question and the reply, without a reasoning block that the prompt begins."""
        cue = self.attempt(QUESTION, reply=True).partition(ASKED)[2]
        return cue.partition(self.block.opener)[0].partition(self.block.closer)[0]

    # Reasoning

    @functools.cached_property
    def _reasoned(self) -> str:
        """A turn with a field for its reasoning. Some templates show that only on request, or with a call."""
        for turn in (ANSWER, CALLING):
            for options in ({}, {"enable_thinking": True}):
                as_json = turn is CALLING and self._takes_json
                text = self._tried([QUESTION, turn | _THINKING], self._takes_parts, as_json, **options)
                if THOUGHT in text:
                    return text.rpartition(ASKED)[2]
        return ""

    @property
    def has_reasoning_field(self) -> bool:
        return bool(self._reasoned)

    @functools.cached_property
    def after_reasoning(self) -> str:
        """What stands between the reasoning and the content of one turn."""
        between, said, _ = self._reasoned.partition(THOUGHT)[2].partition(SAID)
        return between if said else ""

    @functools.cached_property
    def channels(self) -> Channels | None:
        return next((channels for channels in CHANNELS if channels.start in self.after_reasoning), None)

    @functools.cached_property
    def block(self) -> Block:
        before, _, after = self._reasoned.partition(THOUGHT)
        opener, closer = re.search(rf"((?:{TAG})\w*)(\n?)$", before), re.match(rf"\s*({TAG})", after)
        if opener and closer and not self.channels:
            return Block(opener[1], closer[1], opener[2])
        source = str(self.source)
        block = _GEMMA if _GEMMA.closer in source else THINK
        tight = block.opener in source and not re.search(re.escape(block.opener) + r"(\\n|\n)", source)
        return block._replace(gap="") if tight else block

    @functools.cached_property
    def opens_reasoning(self) -> bool:
        return self.attempt(QUESTION, reply=True).rstrip().endswith(self.block.opener)

    def shows_reasoning(self, with_calls: bool) -> bool:
        """Whether the last turn keeps its reasoning. DeepSeek R1's template removes it even there."""
        if (key := ("reasoning", with_calls)) not in self._known:
            turn = CALLING if with_calls else ANSWER
            inline = {"content": self.block.around(THOUGHT) + turn["content"]}
            turn = turn | (_THINKING if self.has_reasoning_field else inline)
            text = self.attempt(QUESTION, turn, tools=TOOLS * with_calls).rpartition(ASKED)[2]
            before, shown, _ = text.partition(THOUGHT)
            self._known[key] = bool(shown) and self.block.closer not in before
        return self._known[key]

    # Tools

    @functools.cached_property
    def lists_tools(self) -> bool:
        return self._shows(QUESTION, words=[TOOL], tools=TOOLS)

    @functools.cached_property
    def asks_for_list(self) -> bool:
        return self._shows(QUESTION, words=[LIST_MARK], tools=TOOLS)

    @functools.cached_property
    def _takes_json(self) -> bool:
        """Whether a call's arguments must be given as JSON text."""
        plain, text = (self._tried([QUESTION, CALLING], self._takes_parts, way) for way in (False, True))
        return VALUE in text and (VALUE not in plain or (self._readable(text) and not self._readable(plain)))

    @functools.cached_property
    def written_call(self) -> str:
        """A turn with one call, or nothing if the template does not write calls."""
        whole = self.attempt(QUESTION, CALLING, tools=TOOLS)
        prompt = self.attempt(QUESTION, tools=TOOLS, reply=True).rpartition(ASKED)[2]
        turn = whole.rpartition(ASKED)[2]
        return turn[shared_length(prompt, turn) :] if VALUE in turn else ""

    @functools.cached_property
    def calls_read_back(self) -> bool:
        text = self.channels.split(self.written_call).rest if self.channels else self.written_call
        return self._readable(text)

    @staticmethod
    def _readable(text: str) -> bool:
        return parse_calls(text.rpartition(ASKED)[2], TOOLS) == [CALL]

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether a tool's result can follow a call that the template wrote."""
        return self._shows(QUESTION, CALLING, RETURNED, ANSWER, QUESTION, words=[RESULT], tools=TOOLS)

    @functools.cached_property
    def shows_results_after_text(self) -> bool:
        result = {"role": "tool", "content": RESULT}
        return self._shows(QUESTION, ANSWER, result, ANSWER, QUESTION, words=[RESULT])

    @functools.cached_property
    def shows_several_calls(self) -> bool:
        second = tool_call(Call(TOOL, {"key": OTHER})) | {"id": "call00002"}
        turn = CALLING | {"tool_calls": [*CALLING["tool_calls"], second]}
        return self._shows(QUESTION, turn, words=[VALUE, OTHER], tools=TOOLS)

    def shows_content_with_calls(self, with_reasoning: bool) -> bool:
        """Content that the template puts after the result of the call is of no use."""
        if (key := ("content", with_reasoning)) not in self._known:
            turn = CALLING | {"content": SAID} | (_THINKING if with_reasoning else {})
            text = self.attempt(QUESTION, turn, *[RETURNED] * self.shows_results, tools=TOOLS)
            self._known[key] = SAID in text.partition(RESULT)[0]
        return self._known[key]


def shared_length(prompt: str, whole: str) -> int:
    """How much of the prompt `whole` begins with, without half a tag at the end."""
    if whole.startswith(prompt):
        return len(prompt)
    differences = (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
    shared = whole[: next(differences, len(whole))]
    half = re.search(r"<[^<>\s]*\Z", shared[-40:])
    return len(shared) - (len(half[0]) if half else 0)


def warn(message: str) -> None:
    warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)


def _line(message: Message) -> str:
    space = "" if message["role"] == "assistant" else " "  # the model writes its own
    return f"{message['role'].capitalize()}:{space}{message['content']}\n"


def _spelt(message: Message, parts: bool, as_json: bool) -> Message:
    """The message under the names and in the types that the template reads."""
    if reasoning := message.get("reasoning_content"):
        message = message | {"thinking": reasoning, "reasoning": reasoning}
    if parts:
        message = message | {"content": [{"type": "text", "text": message["content"]}]}
    if as_json and "tool_calls" in message:
        message = message | {"tool_calls": [_with_json(call) for call in message["tool_calls"]]}
    return message


def _with_json(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
