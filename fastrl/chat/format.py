"""A conversation as the text and the tokens that one model expects, and that model's replies read back."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastrl.chat.calls import OPENINGS, Call, Malformed, Tools, split_calls
from fastrl.chat.endings import Endings
from fastrl.chat.folding import Folding
from fastrl.chat.messages import standard_messages
from fastrl.chat.replies import THINK, Parts, Reply
from fastrl.chat.template import (
    ABOUT,
    CALL,
    OTHER,
    QUESTION,
    TOOL,
    TOOLS,
    VALUE,
    Template,
    Tokenizer,
    shared_length,
    warn,
)
from fastrl.types import Message, Prompt

OPTIONS = "chat_template_kwargs"  # their name in tokenizer_config.json
# The lines of a model that has no template, as a template: then it is prompted as it was trained.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ m.content + eos_token if m.role == 'assistant' else ' ' + m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Written(NamedTuple):
    """A reply as the template writes it."""

    prompt: str  # all that comes before it
    text: str
    end: list[int]  # the token that ends the turn, if the model has one
    unprompted: str = ""  # the end of the generation prompt, if the template writes this reply without it


class ChatFormat:
    """`options` are variables for the template, and add to those that `configure` gave the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, use_template: bool = True, **options: Any) -> None:
        self.tokenizer = tokenizer
        self._template = Template(tokenizer, use_template, options_of(tokenizer) | options)
        self.templated = bool(self._template.source)
        self._in_environment = False
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {i: token for i, token in added.items() if token.special}
        # Put before a text, a special token merges with nothing, and the text is no longer a beginning.
        self._anchor = next(
            (t.content for t in special.values() if not (t.rstrip or t.single_word or t.normalized)), ""
        )
        self.special_ids = set(special)
        self._special_text = re.compile("|".join(re.escape(t.content) for t in special.values()) or "(?!)")

    @staticmethod
    def of(tokenizer: Tokenizer, use_template: bool = True, **options: Any) -> "ChatFormat":
        """Like the constructor, but what was found out about the tokenizer's present template is kept."""
        template = getattr(tokenizer, "chat_template", None)
        state = (template if isinstance(template, str) else repr(template), tokenizer.eos_token)
        return _shared(tokenizer, use_template, json.dumps(options), (*state, repr(options_of(tokenizer))))

    @functools.cached_property
    def for_environments(self) -> "ChatFormat":
        """The format of episodes whose calls are run. Their messages hold each reply as one text."""
        other = ChatFormat(self.tokenizer, self.templated, **self._template.options)
        other._template, other._in_environment = self._template, True
        other.__dict__["for_environments"] = other
        return other

    # From messages to text

    def render(self, context: Prompt, tools: Tools = (), *, begun: bool = True) -> str:
        """The text up to where the assistant speaks. A string is taken as already formatted.

        If the last message is the assistant's, its turn is continued, unless `begun` is false.
        """
        if isinstance(context, str):
            return str(context)
        if begun and (last := self.begun(context)):
            # The mark keeps trailing spaces from being trimmed.
            field = "content" if last["content"] else "reasoning_content"
            marked = last | {field: last.get(field, "") + OTHER}
            if marked[field] == OTHER:
                return self.render(context[:-1], tools, begun=False)
            written = self.write(context[:-1], marked, tools)
            return written.prompt + written.text.rpartition(OTHER)[0]
        messages, tools = self._folded([*context, {"role": "assistant", "content": "?"}], tools)
        return self._template.apply(messages[:-1], tools, reply=True)

    def begun(self, context: Prompt) -> Message | None:
        """The last message, if it is a reply that can be continued."""
        if isinstance(context, str) or not context or not isinstance(context[-1], Mapping):
            return None
        if context[-1].get("role") != "assistant":
            return None
        last = standard_messages(context)[-1]
        return None if "tool_calls" in last else last

    def write(self, context: list[Message], reply: Message, tools: Tools = ()) -> Written:
        """The turn that the template writes for `reply`, after the prompt that a model gets for it."""
        template = self._template
        (*earlier, reply), tools = self._folded([*context, reply], tools)
        earlier, calls = earlier or [{"role": "user", "content": ""}], "tool_calls" in reply
        inline = self._folding.reasoning_in(reply["content"])
        reasoning = reply.get("reasoning_content") or inline.reasoning
        if lost := reasoning and not template.shows_reasoning(calls):
            reply = {key: value for key, value in reply.items() if key != "reasoning_content"}
            reply["content"] = inline.rest

        prompt, whole = template.apply(earlier, tools, reply=True), template.apply([*earlier, reply], tools)
        opener = template.block.opener + template.block.gap
        if not whole.startswith(prompt.removesuffix(opener)):  # earlier turns are written anew with the reply
            cue, alone = template.apply([QUESTION], reply=True), template.apply([QUESTION, reply])
            start = shared_length(cue, alone)
            before = prompt.removesuffix(cue[start:])
            if not cue[:start].endswith(opener):  # Gemma 4 opens a block only after a tool's result
                before = before.removesuffix(opener)
            whole = before + alone[start:]
        if lost and reasoning:
            start, block = shared_length(prompt, whole), template.block
            before = whole[:start]
            for mark in (block.closer, block.opener):
                before = before.rstrip().removesuffix(mark) if before.rstrip().endswith(mark) else before
            whole = before + block.around(reasoning) + block.split(whole[start:]).rest
        start = shared_length(prompt, whole)
        return Written(whole[:start], *self._endings.split(whole[start:], calls), prompt[start:])

    def ended(self, text: str, prompt: str) -> tuple[str, list[int]]:
        """A reply to a prompt that is given as text, and the token that ends it, which it may spell."""
        own = self if self.templated else ChatFormat.of(self.tokenizer)
        endings = own._endings if own.is_formatted(prompt) else self._endings
        spelt = text.rstrip().endswith(tuple(endings.tokens))
        return endings.split((text.rstrip() if spelt else text) + endings.trailer)

    def call_opening(self, context: list[Message], tools: Tools, name: str | None = None) -> str:
        """The text with which a reply that calls a tool begins: up to the name, or through it if given."""
        call = {"role": "assistant", "tool_calls": [{"name": TOOL, "arguments": {}}]}
        return self.write(context, call, tools).text.partition(TOOL)[0] + (name or "")

    def conversation(self, messages: list[Message], tools: Tools = ()) -> str:
        """The text of a whole conversation, as a reward model reads it."""
        folded, shown = self._folded(messages, tools)
        last = standard_messages(messages[-1:])[0]
        if "reasoning_content" in last and not self._template.shows_reasoning("tool_calls" in folded[-1]):
            written = self.write(messages[:-1], last, tools)
            return written.prompt + written.text + self.tokenizer.decode(written.end) + self._endings.trailer
        return self._template.apply(folded, shown)

    def before_answer(self, context: list[Message]) -> str:
        """A prompt after which the answer comes at once, with no reasoning before it."""
        written, block = self.write(context, {"role": "assistant", "content": OTHER}), self._template.block
        if not written.unprompted:
            return written.prompt + written.text.rpartition(OTHER)[0]
        prompt = written.prompt + written.unprompted
        return prompt + block.around("").removeprefix(block.opener + block.gap) * self.is_thinking(prompt)

    def problem(self, prompt: Prompt, system_prompt: str | None = None, tools: Tools = ()) -> Prompt:
        """A problem's prompt as messages, or as text if it is to be sent as it stands."""
        if isinstance(prompt, str):
            if self.is_formatted(prompt) and (system_prompt or tools):
                what = "a system prompt" if system_prompt else "tools"
                raise ValueError(
                    f"the prompt is in the chat template's form already, so {what} cannot be added"
                )
            if self.is_formatted(prompt) or not (self.templated or tools):
                return f"{system_prompt}\n\n{prompt}" if system_prompt else prompt
            prompt = [{"role": "user", "content": prompt.removeprefix(self.tokenizer.bos_token or "")}]
        if system_prompt and prompt and prompt[0].get("role") not in ("system", "developer"):
            return [{"role": "system", "content": system_prompt}, *prompt]
        return prompt

    def is_formatted(self, text: str) -> bool:
        """Whether the text has been through this template already, which its special tokens give away."""
        cue = self._template.cue.strip() if self.templated else ""
        return bool(self._special_text.search(cue)) and cue in text

    def _ends_with_reply(self, text: str) -> bool:
        if not self.is_formatted(text):
            return False
        turn, endings = text.rpartition(self._template.cue.strip())[2].rstrip(), (*self._endings.tokens,)
        return turn.endswith(endings) and sum(map(turn.count, endings)) == 1

    # From text to tokens

    def problem_ids(self, prompt: Prompt, system_prompt: str | None = None, tools: Tools = ()) -> list[int]:
        """The ids of a problem's prompt. Messages go through the template even where strings do not."""
        context = self.problem(prompt, system_prompt, tools)
        chat = self if self.templated else ChatFormat.of(self.tokenizer)
        if isinstance(context, str):
            if chat._ends_with_reply(context):
                raise ValueError("the prompt ends with the assistant's whole reply; cut that off")
            return self.encode(context)
        if not chat.templated:
            raise ValueError(
                "this model has no chat template, so a prompt cannot have messages or tools: "
                "give it one with --chat-template-file"
            )
        return chat.encode(chat.render(context, tools), rendered=True)

    def encode(self, text: str, *, rendered: bool = False, follows: bool = False) -> list[int]:
        """The text's ids. The tokenizer adds its start token only where the text needs one and has none.

        A template writes its own, so `rendered` text gets none. Text that `follows` other tokens gets
        neither that nor a leading space.
        """
        text = text.encode(errors="replace").decode()  # tokenizers refuse a lone surrogate
        if follows and self._anchor:
            return self._ids(self._anchor + text, False)[1:]
        has_start = text.startswith(self.tokenizer.bos_token or "\0")
        return self._ids(text, not (follows or has_start or (rendered and self.templated)))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which a turn ends. The first ends a plain reply."""
        return self._endings.stop_ids

    def writes(self, token: int) -> bool:
        """Whether the template itself ends turns with this token."""
        return token in self._endings.tokens.values()

    def splits_special(self, text: str, at: int) -> bool:
        first = self._special_text.search(text)
        return bool(first and first.start() < at < first.end())

    def as_text(self, text: str) -> str:
        """A web page that spells a special token must not end the turn, or speak as the user."""
        return self._special_text.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    # From a reply to its parts

    def parse(self, reply: str | Sequence[int], prompt: str = "", tools: Tools = ()) -> Reply:
        """Reads a sampled reply, given as ids or as text with its special tokens. It never raises.

        `prompt` is the text that it follows, which may have begun the reasoning. Calls are looked for
        only if there are `tools`, and never in the reasoning.
        """
        parts = self._parts(reply, prompt, tools)
        content, calls = split_calls(parts.rest, tools) if tools else (parts.rest, [])
        content = content if any(isinstance(call, Malformed) for call in calls) else self._words(content)
        return Reply(content, parts.reasoning and self._words(parts.reasoning), calls)

    def said(
        self, text: str, ids: Sequence[int], prompt: str, tools: Tools = (), stop: Sequence[str] = ()
    ) -> str:
        """The reply for an environment or a reward function, from the engine's `text` and its `ids`.

        That text lacks special tokens, and the start of a reasoning block that the prompt opened. Where
        this hides what was reasoning or a call, the reasoning is put in <think> and the calls are kept.
        """
        template = self._template
        marked = not self.special_ids.isdisjoint(ids[:-1]) or template.block.opener != THINK.opener
        if marked or template.channels or (tools and self._by_response_template):
            parts = self._parts(ids, prompt, tools)
            calls = tools and split_calls(parts.rest, tools)[1]
            rest = parts.rest if calls else self._words(parts.rest)
            visible = parts.reasoning is None or (THINK.closer in text and not template.channels)
            if template.channels or not visible or (calls and calls != split_calls(text, tools)[1]):
                text = str(Parts(parts.reasoning and self._words(parts.reasoning), rest, parts.unfinished))
                return functools.reduce(lambda kept, string: kept.partition(string)[0], stop, text)
        cut_off = THINK.closer not in text and not text.lstrip().startswith(THINK.opener)
        return THINK.opener + text if cut_off and self.is_thinking(prompt) else text

    def is_thinking(self, prompt: str) -> bool:
        """Whether the prompt ends inside a reasoning block."""
        template = self._template
        if prompt.rstrip().endswith(template.block.opener):
            return True
        _, cue, turn = prompt.rpartition(template.cue or "\0")
        return bool(cue) and template.block.split(turn).unfinished

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings with which a part of a reply can begin or end. Text before the first is plain."""
        template = self._template
        parts = template.channels
        marks = (parts.start, *parts.ends, "<|", " to=") if parts else template.block[:2]
        return (*dict.fromkeys((*marks, *THINK[:2])), *OPENINGS, '{"')

    def before_header(self, text: str, prompt: str) -> str:
        """The start of a reply, without a header that it has only begun and that would read as content."""
        if channels := self._template.channels:
            before, _, last = (prompt + text).rpartition(channels.start)
            return text if channels.body.search(last) else before[len(prompt) :]
        return "" if self._endings.header.startswith(text) else text

    def _parts(self, reply: str | Sequence[int], prompt: str, tools: Tools) -> Parts:
        text = whole = reply if isinstance(reply, str) else self.tokenizer.decode(list(reply))
        for ending in (*self._endings.tokens, self.tokenizer.eos_token or ""):
            text = text.removesuffix(ending)
        ended, template = len(text) < len(whole), self._template
        text = text.removesuffix(self._endings.closing).removeprefix(self._endings.header)
        if tools and ended and self._by_response_template:
            return self._transformers_parts(whole, prompt, tools) or Parts(None, text)
        if template.channels:
            return template.channels.split(text, prompt)
        parts = template.block.split(text, self.is_thinking(prompt))
        return THINK.split(text) if parts.reasoning is None else parts

    @functools.cached_property
    def _by_response_template(self) -> bool:
        """Whether the calls have a syntax that only the tokenizer's own response template reads.

        Its patterns may be slow on hostile text, and accept a call that was cut off, so it comes second
        and gets only finished turns.
        """
        template = self._template
        if not getattr(self.tokenizer, "response_template", None) or template.calls_read_back:
            return False
        prompt = template.attempt(QUESTION, tools=TOOLS, reply=True)
        parts = self._transformers_parts(template.written_call, prompt, TOOLS)
        return parts is not None and split_calls(parts.rest)[1] == [CALL]

    def _transformers_parts(self, text: str, prompt: str, tools: Tools) -> Parts | None:
        try:
            parsed = self.tokenizer.parse_response(text, prefix=prompt, tools=list(tools))
            (message,) = standard_messages([{"content": ""} | parsed | {"role": "assistant"}])
        except Exception:  # its parsers may raise anything, and the text is then content
            return None
        calls = (str(Call(**call["function"])) for call in message.get("tool_calls", ()))
        return Parts(message.get("reasoning_content"), "\n".join(filter(None, [message["content"], *calls])))

    def _words(self, text: str) -> str:
        return self._special_text.sub("", text)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _folded(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        messages = standard_messages(messages)
        for message in messages:
            if message["role"] == "tool":
                message["content"] = self.as_text(message["content"])
            elif (
                message["role"] == "assistant"
            ):  # a file may spell the end of the turn, which would come twice
                for ending in (self.tokenizer.eos_token, *self._endings.tokens):
                    if ending and (content := message["content"].rstrip()).endswith(ending):
                        message["content"] = content.removesuffix(ending)
        return (self._tool_folding if tools else self._folding)(messages, tools)

    @functools.cached_property
    def _endings(self) -> Endings:
        return Endings(self._template)

    @functools.cached_property
    def _folding(self) -> Folding:
        return Folding(self._template)

    @functools.cached_property
    def _tool_folding(self) -> Folding:
        template = self._template
        example = self._endings.split(template.written_call)[0].strip()
        example = example.replace(TOOL, "NAME").replace(VALUE, "VALUE").replace('"key"', '"KEY"')
        unread = self._in_environment and not (template.calls_read_back or self._by_response_template)
        if unread and template.written_call:
            warn(
                f"the chat template writes a tool call as {example!r}, which cannot be read back, so the "
                "system prompt asks for JSON in <tool_call> instead"
            )
        elif unread and template.lists_tools:
            listing = template.attempt(QUESTION, tools=TOOLS)
            if ABOUT in listing and not any(opening.rstrip("[") in listing for opening in OPENINGS):
                warn(
                    "the chat template lists tools but does not show how a call is written; calls are "
                    "run only if the model writes them in a syntax that the manual lists"
                )
        return Folding(template, unread and bool(template.written_call), self._in_environment, example)


def options_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """The variables that `configure` gave the tokenizer's template."""
    return dict(getattr(tokenizer, "init_kwargs", {}).get(OPTIONS) or {})


@functools.lru_cache(maxsize=8)
def _shared(tokenizer: Tokenizer, use_template: bool, options: str, state: object) -> ChatFormat:
    return ChatFormat(tokenizer, use_template, **json.loads(options))
