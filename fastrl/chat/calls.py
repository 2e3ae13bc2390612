"""Finds the tool calls in generated text, in any family's syntax, in time linear in its length."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from fastrl.chat.values import json_extent, literal, load_json, members, skip_space, typed

Tools = Sequence[Mapping[str, Any]]

MAX_CALLS = 16  # in one turn
FORMAT = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'
# What a call, or the list around it, can begin with.
OPENINGS = (
    *("<tool_call>", "<|tool_call|>", "<|tool_call>", "<|tool_call_start|>", "[TOOL_CALLS]", "functools["),
    *("<function_calls>", "<atem:function_calls>", "<\uff5cDSML\uff5c", "<\uff5ctool\u2581call"),
)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        """The call as it is written for a model that has no syntax of its own."""
        named = {"name": self.name, "arguments": self.arguments}
        return f"<tool_call>{json.dumps(named, ensure_ascii=False, default=str)}</tool_call>"


@dataclass(frozen=True)
class Malformed:
    reason: str
    form: str = FORMAT  # what the model should have written


def parse_calls(text: str, tools: Tools = ()) -> list[Call | Malformed]:
    """The marked calls or, in a text without marks, the JSON objects that have a name and arguments.

    `tools` gives their types to arguments that are written without quotes.
    """
    return split_calls(text, tools)[1]


def split_calls(text: str, tools: Tools = ()) -> tuple[str, list[Call | Malformed]]:
    """The text without its calls, and the calls. A malformed one also stays in the text."""
    found = list(islice(_bare(text), MAX_CALLS + 1))
    mark = _MARK.search(text)
    if mark and not any(mark.start() in span and isinstance(call, Call) for span, call in found):
        functions = (tool.get("function", tool) for tool in tools)
        schemas = {f.get("name"): (f.get("parameters") or {}).get("properties") or {} for f in functions}
        found = list(islice(_marked(text, schemas), MAX_CALLS + 1))
    if len(found) > MAX_CALLS:
        found[-1] = range(0), Malformed(f"only the first {MAX_CALLS} calls of a turn are run")
    rest, at = [], 0
    for span in (span for span, call in found if isinstance(call, Call)):
        rest.append(text[at : span.start])
        at = span.stop
    calls = [call for _, call in found]
    if not rest:
        return text, calls
    rest.append(text[at:])
    if all(isinstance(call, Call) for call in calls):
        rest = [_WRAPPER.sub("", part) for part in rest]
    return "".join(part for part in rest if part.strip()).strip(), calls


_Schemas = Mapping[str, Mapping[str, Any]]  # tool -> argument -> its schema
_Read = Iterator[tuple[Call | Malformed, int]]  # each call with its end; a ValueError gives up on the rest


class _Syntax(NamedTuple):
    mark: str
    read: Callable[[str, int, _Schemas], _Read]
    form: str


def _marked(text: str, schemas: _Schemas) -> Iterator[tuple[range, Call | Malformed]]:
    # Each mark gives at least one result, so MAX_CALLS bounds how often a broken stretch is read again.
    position = 0
    while mark := _MARK.search(text, position):
        syntax, position = _SYNTAXES[(mark.lastindex or 1) - 1], mark.end()
        try:
            for call, position in syntax.read(text, mark.end(), schemas):  # a mark in a string is only text
                yield range(mark.start(), position), call
        except ValueError as error:
            yield range(0), Malformed(str(error), syntax.form)


def _expect(pattern: str, text: str, at: int, what: str) -> re.Match[str]:
    if not (match := re.compile(pattern, re.S).match(text, at)):
        raise ValueError(f"expected {what}")
    return match


def _json(text: str, at: int, schemas: _Schemas) -> _Read:
    """Qwen 2.5 and 3, Hermes, SmolLM3, Granite, Phi-4-mini and early Mistral."""
    body: re.Match[str] | None = _expect(r"\s*+(?:```\w*+\s*+)?(?=[{\[])", text, at, "a JSON object")
    while body:
        end, _ = json_extent(text, body.end())
        value = load_json(text[body.end() : end])
        yield from ((_as_call(one), end) for one in (value if value and isinstance(value, list) else [value]))
        body = _ANOTHER.match(text, end)


def _name_then_json(head: str) -> Callable[[str, int, _Schemas], _Read]:
    """Mistral and DeepSeek V3."""

    def read(text: str, at: int, schemas: _Schemas) -> _Read:
        name = _expect(head + r"(?=\{)", text, at, "the tool's name, and its arguments as a JSON object")
        end, _ = json_extent(text, name.end())
        fence = "\n```" if text.startswith("\n```", end) else ""
        yield Call(name[1], load_json(text[name.end() : end])), end + len(fence)

    return read


def _elements(head: str, key: str, value_end: str, end: str, padded: bool = False) -> Callable[..., _Read]:
    """The XML-like syntaxes. Their values are not escaped, so one ends only where more markup follows."""
    opener, closer = re.compile(rf"\s*+{key}"), re.compile(rf"\s*+{end}")
    ending = re.compile(rf"{value_end}(?=\s*+(?:{key}|{end}))")

    def read(text: str, at: int, schemas: _Schemas) -> _Read:
        name, arguments = _expect(head, text, at, "the tool's name"), {}
        at = name.end()
        while not (closed := closer.match(text, at)):
            if not (argument := opener.match(text, at)):
                raise ValueError("expected an argument, or the end of the call")
            if not (stop := ending.search(text, argument.end())):
                raise ValueError(f"the argument {argument[1][:40]!r} or the call is not closed")
            raw, at = text[argument.end() : stop.start()], stop.end()
            raw = raw.removeprefix("\n").removesuffix("\n") if padded else raw
            schema = schemas.get(name[1], {}).get(argument[1])
            if argument.lastindex == 2:  # the call itself says whether it is a string
                schema = {"type": "string"} if argument[2] == "true" else None
            arguments[argument[1]] = typed(raw, schema)
        yield Call(name[1], arguments), closed.end()

    return read


def _python(text: str, at: int, schemas: _Schemas) -> _Read:
    """LFM2 and OLMo 3."""
    name: re.Match[str] | None = _expect(rf"\s*+\[?\s*+({_NAME})\(", text, at, "a call such as name(x=1)")
    while name:
        arguments, at = members(text, name.end(), "=", ")")
        bracket = skip_space(text, at)
        yield Call(name[1], arguments), bracket + 1 if text.startswith("]", bracket) else at
        name = _NEXT_PYTHON.match(text, at)


def _gemma(text: str, at: int, schemas: _Schemas) -> _Read:
    name = _expect(rf"\s*+call:({_NAME})(?=\{{)", text, at, "call:, the tool's name and its arguments")
    arguments, end = literal(text, name.end())
    yield Call(name[1], arguments), end


_NAME = r"[\w.-]++"
_SPACE = "(?:atem:|\uff5cDSML\uff5c ?)?"  # the namespaces of Muse and DeepSeek V4
_DEEP = "<\uff5ctool\u2581{}\uff5c>".format
_CALL_BEGINS, _CALL_ENDS, _SEPARATOR = _DEEP("call\u2581begin"), _DEEP("call\u2581end"), _DEEP("sep")
_SYNTAXES = (
    _Syntax(  # Qwen3-Coder, Qwen3.5 and Nemotron 3
        r"<tool_call>(?=\s*+<function)",
        _elements(
            r"\s*+<function=([^<>\s]++)>", r"<parameter=([^<>\n]++)>", "</parameter>", "</function>", True
        ),
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    ),
    _Syntax(  # GLM and Laguna
        rf"<tool_call>(?={_NAME}\s*+(?:<arg_key>|</tool_call>))",
        _elements(
            f"({_NAME})", r"<arg_key>([^<>]++)</arg_key>\s*+<arg_value>", "</arg_value>", "</tool_call>"
        ),
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
    ),
    _Syntax(r'<tool_call>|<\|tool_call\|>|(?:\[TOOL_CALLS\]|functools)(?=\s*+\[\s*+\{\s*+")', _json, FORMAT),
    _Syntax(
        r"\[TOOL_CALLS\]",
        _name_then_json(rf"\s*+({_NAME})(?:\[CALL_ID\]\w++)?\[ARGS\]\s*+"),
        "[TOOL_CALLS]NAME[ARGS]{...}",
    ),
    _Syntax(
        _CALL_BEGINS,
        _name_then_json(rf"(?:function{_SEPARATOR}(?!\{{))?({_NAME})(?:{_SEPARATOR}|\s*+```json)\s*+"),
        f"{_CALL_BEGINS}NAME{_SEPARATOR}{{...}}{_CALL_ENDS}",
    ),
    _Syntax(
        rf"<{_SPACE}invoke(?= name=)",
        _elements(
            r' name="([^"<>]++)">',
            rf'<{_SPACE}parameter name="([^"<>]++)"(?: string="(true|false)")?>',
            rf"</{_SPACE}parameter>",
            rf"</{_SPACE}invoke>",
        ),
        "the call as the instructions show it",
    ),
    _Syntax(r"<\|tool_call_start\|>|<function_calls>(?!\s*+<)", _python, "NAME(KEY=VALUE, ...)"),
    _Syntax(r"<\|tool_call>", _gemma, "<|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>"),
)
_MARK = re.compile("|".join(f"({syntax.mark})" for syntax in _SYNTAXES))
_WRAPPER = re.compile(
    rf"</tool_call>|<tool_call\|>|<\|(?:tool_call_end|python_tag)\|>|</?{_SPACE}(?:function_)?calls>|"
    + _DEEP("calls?\u2581(?:begin|end)")
)
_ANOTHER = re.compile(r"[\s,;]*+(?=\{)")
_NEXT_PYTHON = re.compile(rf"[\s,]*+({_NAME})\(")
_BARE = re.compile(r'\{\s*+"(?:name|arguments|parameters|function|type|id)"\s*+:')
_HAS_NAME = re.compile(r'"name"\s*+:')
_HAS_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*+:')


def _bare(text: str) -> Iterator[tuple[range, Call | Malformed]]:
    """Llama 3, and models that forget the tags."""
    position = 0
    while match := _BARE.search(text, position):
        position, _ = json_extent(text, match.start())
        span, source = range(match.start(), position), text[match.start() : position]
        if not (_HAS_NAME.search(source) and _HAS_ARGUMENTS.search(source)):
            continue
        try:
            value = _unwrap(load_json(source))
        except ValueError as error:
            yield span, Malformed(str(error))
            continue
        if "name" in value and ("arguments" in value or "parameters" in value):
            yield span, _as_call(value)


def _unwrap(value: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form keeps the call under "function"."""
    return value["function"] if isinstance(value.get("function"), dict) else value


def _as_call(value: Any) -> Call | Malformed:
    value = _unwrap(value) if isinstance(value, dict) else {}
    if not isinstance(value.get("name"), str):
        return Malformed('it has no "name"')
    arguments = next((value[key] for key in ("arguments", "parameters", "args") if key in value), None)
    if isinstance(arguments, str):
        try:
            arguments = load_json(arguments) if arguments.strip() else None
        except ValueError as error:
            return Malformed(f'"arguments" must be an object ({error})')
    if not isinstance(arguments, dict | None):
        return Malformed('"arguments" must be an object')
    return Call(value["name"], arguments or {})
