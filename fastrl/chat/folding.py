"""Rewrites what a template would drop or reject as something that it shows."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastrl.chat.calls import Call, Tools, split_calls
from fastrl.chat.messages import standard_messages, standard_tools
from fastrl.chat.replies import THINK, Parts, tool_call
from fastrl.chat.template import LIST_MARK, Template, warn
from fastrl.types import Message

JSON_CALL = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
INSTRUCTIONS = "To use a tool, write {} and wait for its result. The tools are:"

_KNOWN = {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id", "weight", "prefix"}
_SPEAKING = {
    "function_calls": "give the calls as 'tool_calls'",
    "tool_plan": "give it as 'reasoning_content'",
    "tool_responses": "give each result a message of the role 'tool'",
    **dict.fromkeys(("tools", "functions"), "give the schemas beside the messages, as 'tools'"),
    **dict.fromkeys(("documents", "context"), "put its text in 'content'"),
}


@dataclass(frozen=True)
class Folding:
    template: Template
    calls_as_text: bool = False  # the template's own way with tools is not used
    reads_text: bool = False  # a reply's calls may be in its content, as an environment keeps them
    example: str = JSON_CALL  # of a call, for a template that does not explain its own

    def __call__(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """The messages and the tools to give to the template."""
        messages, tools = standard_messages(messages), standard_tools(tools)
        self._check_fields(messages)
        if self.reads_text and tools and self._writes_calls:
            messages = standard_messages(list(self._with_calls(messages, tools)))
        if all(message["role"] != "user" for message in messages) and self.template.needs_user:
            first = next((i for i, m in enumerate(messages) if m["role"] in ("assistant", "tool")), 0)
            messages.insert(first, {"role": "user", "content": ""})
        messages = self._results([self._reply(m) if m["role"] == "assistant" else m for m in messages])
        messages = self._roles(messages)
        if tools and not self._lists_tools:
            messages = _instructed(messages, tools, self.example if self._writes_calls else JSON_CALL)
            tools = ()
        return self._turns(messages), tools

    def reasoning_in(self, content: str) -> Parts:
        """Takes the reasoning out of a written reply, whose prompt may have opened the block."""
        for block in (self.template.block, THINK):
            if block.opener in content or block.closer in content:
                headless = block.closer in content and block.opener not in content.partition(block.closer)[0]
                parts = block.split(content, headless and self.template.opens_reasoning)
                if parts.reasoning is not None:
                    return parts
        return Parts(None, content)

    @property
    def _writes_calls(self) -> bool:
        return not self.calls_as_text and bool(self.template.written_call) and self.template.shows_results

    @property
    def _lists_tools(self) -> bool:
        template = self.template
        usable = self._writes_calls or (not self.calls_as_text and template.shows_results_after_text)
        return usable and template.lists_tools

    def _check_fields(self, messages: list[Message]) -> None:
        """Data sets keep notes of their own in messages, so only a field that speaks is refused."""
        for name in {name for m in messages for name in m.keys() - _KNOWN if m[name]}:
            if not re.search(rf"[.'\"]{re.escape(str(name))}\b", str(self.template.source)):
                fault = f"the chat template does not show the field {name!r:.40} of a message"
                if name in _SPEAKING:
                    raise ValueError(f"{fault}: {_SPEAKING[name]}")
                warn(fault)

    def _with_calls(self, messages: list[Message], tools: Tools) -> Iterator[Message]:
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            answered = following is None or following["role"] == "tool"
            if message["role"] == "assistant" and answered and "tool_calls" not in message:
                parts = self.reasoning_in(message["content"])
                content, found = split_calls(parts.rest, tools)
                calls = [tool_call(call) for call in found if isinstance(call, Call)]
                if (
                    calls
                    and len(calls) == len(found)
                    and (len(calls) < 2 or self.template.shows_several_calls)
                ):
                    thought = {"reasoning_content": parts.reasoning} if parts.reasoning else {}
                    message = message | {"content": content, "tool_calls": calls} | thought
            yield message

    def _reply(self, message: Message) -> Message:
        template, message = self.template, dict(message)
        content, calls = message["content"], message.pop("tool_calls", [])
        reasoning, inline = message.pop("reasoning_content", ""), self.reasoning_in(content)
        if inline.reasoning is not None:
            foreign = template.opens_reasoning or template.block.opener != THINK.opener
            if reasoning or template.has_reasoning_field:
                reasoning, content = _joined(reasoning, inline.reasoning), inline.rest
            elif foreign and not content.lstrip().startswith(template.block.opener):
                reasoning, content = inline.reasoning, inline.rest
        in_field = bool(reasoning) and template.has_reasoning_field

        if calls and not self._writes_calls:
            content, calls = _with_text(content, self._spelt(calls)), []
        elif len(calls) > 1 and not template.shows_several_calls:
            raise ValueError(
                f"the chat template shows only one of a message's 'tool_calls', and one has {len(calls)}: "
                "give each call and its result a turn of their own"
            )
        elif (
            calls
            and (content.strip() or (reasoning and not in_field))
            and not template.shows_content_with_calls(in_field)
        ):
            if template.has_reasoning_field:
                reasoning, content = _joined(reasoning, content), ""
            else:  # Llama 3
                bare = ({"name": c.name, "parameters": c.arguments} for c in map(_call, calls))
                content, calls = _with_text(content, (json.dumps(c, ensure_ascii=False) for c in bare)), []
        if reasoning and not template.has_reasoning_field:
            reasoning, content = "", template.block.around(reasoning) + content
        if not (content or calls or template.takes_empty_replies):
            content = " "
        fields = {"reasoning_content": reasoning, "tool_calls": calls}
        return message | {"content": content} | {name: value for name, value in fields.items() if value}

    def _spelt(self, calls: list[Message]) -> Iterator[str]:
        """Granite's template writes no calls, but tells the model how to."""
        if self._lists_tools and self.template.asks_for_list:
            yield LIST_MARK + json.dumps(
                [call["function"] for call in calls], ensure_ascii=False, default=str
            )
        else:
            yield from map(str, map(_call, calls))

    def _results(self, messages: list[Message]) -> list[Message]:
        if all(message["role"] != "tool" for message in messages):
            return messages
        after_text = self._lists_tools and self.template.shows_results_after_text
        folded: list[Message] = []
        shown = False  # whether the template shows a result in this place
        for message in messages:
            if message["role"] != "tool":
                shown = "tool_calls" in message or (message["role"] == "assistant" and after_text)
            elif not shown:
                _add_result(folded, message)
                continue
            folded.append(message)
        return folded

    def _roles(self, messages: list[Message]) -> list[Message]:
        folded: list[Message] = []
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "user" and message.get("name") and not self.template.shows_names:
                message = message | {"content": f"{message['name']}: {message['content']}"}
            if role not in ("user", "assistant", "tool"):
                after, before_reply = _place(folded, messages[index + 1 :])
                if role == "developer" and not self.template.shows_role(role, after, before_reply):
                    role, message = "system", message | {"role": "system"}
                if not self.template.shows_role(role, after, before_reply):
                    if role != "system":
                        raise ValueError(f"the chat template cannot show a message with the role {role!r}")
                    if after == "opening":
                        earlier = folded.pop()
                        message = earlier | {"content": _joined(earlier["content"], message["content"])}
                    elif folded:
                        message = message | {"role": "user"}
            folded.append(message)
        return folded

    def _turns(self, messages: list[Message]) -> list[Message]:
        """Joins the user's messages and adds silent ones, as far as the template insists on it."""
        template, turns = self.template, list[Message]()
        unspoken = messages and messages[0]["role"] == "system" and not template.shows_role("system")
        for message in [messages[0] | {"role": "user"}, *messages[1:]] if unspoken else messages:
            role, last = message["role"], turns[-1]["role"] if turns else "system"
            if role == last == "user" and (unspoken or template.alternates):
                message = message | {"content": f"{turns.pop()['content']}\n\n{message['content']}"}
            elif role == "assistant" and (
                (last == "assistant" and not template.lets_assistant_go_on)
                or (_is_opening(turns) and not template.lets_assistant_begin)
            ):
                turns.append({"role": "user", "content": ""})
            turns.append(message)
        return turns


def tools_in_words(messages: list[Message], tools: Tools) -> list[Message]:
    """For a format with no place for tools: they go in the system prompt, and the user gives results."""
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            _add_result(plain, message)
        else:
            plain.append(message)
    return _instructed(plain, tools, JSON_CALL) if tools else plain


def _is_opening(messages: list[Message]) -> bool:
    return all(message["role"] in ("system", "developer") for message in messages)


def _place(earlier: list[Message], later: list[Message]) -> tuple[str, bool]:
    """Where a message stands, as `Template.shows_role` takes it."""
    if _is_opening(earlier):
        return "opening" if earlier else "nothing", False
    following = next((m["role"] for m in later if m["role"] in ("user", "assistant")), None)
    return earlier[-1]["role"], following == "assistant"


def _add_result(messages: list[Message], result: Message) -> None:
    earlier = messages.pop() if messages and messages[-1]["role"] == "user" else {"role": "user"}
    before = f"{earlier['content']}\n" if "content" in earlier else ""
    messages.append(earlier | {"content": f"{before}<tool_response>{result['content']}</tool_response>"})


def _instructed(messages: list[Message], tools: Tools, example: str) -> list[Message]:
    has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
    system = messages[0] if has_system else {"role": "system", "content": ""}
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    lines = [*[system["content"], ""] * has_system, INSTRUCTIONS.format(example), *schemas]
    return [system | {"content": "\n".join(lines)}, *messages[has_system:]]


def _call(call: Message) -> Call:
    return Call(call["function"]["name"], call["function"]["arguments"])


def _with_text(content: str, calls: Iterator[str]) -> str:
    return content + "\n" * (content[-1:] not in ("", "\n")) + "\n".join(calls)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
