"""Find the tool calls in generated text, in time linear in its length."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

MAX_CALLS = 16  # in one turn
MAX_DEPTH = 32
OPEN = "<tool_call>"
FORMAT = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'

_BODY = re.compile(r"\s*+(?:```\w*+\s*+)?(?=[{\[])")
_ANOTHER = re.compile(r"[\s,;]*+(?=\{)")
_BARE = re.compile(r'\{\s*+"(?:name|arguments|parameters|function|type|id)"\s*+:')
_NAME = re.compile(r'"name"\s*+:')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*+:')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.S)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Malformed:
    reason: str


def parse_calls(text: str) -> list[Call | Malformed]:
    """The tagged calls or, in a text without tags, the JSON objects that have a name and arguments."""
    bare = list(islice(_bare(text), MAX_CALLS + 1))
    tag = text.find(OPEN)
    quoted = any(tag in span and isinstance(call, Call) for span, call in bare)
    calls = [call for _, call in bare] if tag < 0 or quoted else list(islice(_tagged(text), MAX_CALLS + 1))
    if len(calls) > MAX_CALLS:
        calls[-1] = Malformed(f"only the first {MAX_CALLS} calls of a turn are run")
    return calls


def _tagged(text: str) -> Iterator[Call | Malformed]:
    # Each tag gives at least one result, so MAX_CALLS bounds how often a broken stretch is read again.
    position = 0
    while (tag := text.find(OPEN, position)) >= 0:
        position = tag + len(OPEN)
        body = _BODY.match(text, position)
        if not body:
            yield Malformed("a JSON object must follow the tag")
        while body:
            end, _ = _extent(text, body.end())
            try:
                value = _load(text[body.end() : end])
            except ValueError as error:
                yield Malformed(str(error))
                break
            yield from map(_as_call, value if value and isinstance(value, list) else [value])
            position = end  # a tag inside one of its strings is only text
            body = _ANOTHER.match(text, position)


def _bare(text: str) -> Iterator[tuple[range, Call | Malformed]]:
    position = 0
    while match := _BARE.search(text, position):
        position, _ = _extent(text, match.start())
        span, source = range(match.start(), position), text[match.start() : position]
        if not (_NAME.search(source) and _ARGUMENTS.search(source)):
            continue
        try:
            value = _unwrap(_load(source))
        except ValueError as error:
            yield span, Malformed(str(error))
            continue
        if "name" in value and ("arguments" in value or "parameters" in value):
            yield span, _as_call(value)


def _extent(text: str, start: int) -> tuple[int, int]:
    """Where the bracket at `start` is closed (or the text ends), and the deepest nesting on the way."""
    depth = deepest = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "{[") - (token[0] in "}]")
        deepest = max(deepest, depth)
        if depth <= 0:
            return token.end(), deepest
    return len(text), deepest


def _load(source: str) -> Any:
    if _extent(source, 0)[1] > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    try:
        # Not strict: models put real line breaks into strings of code.
        return json.loads(source, strict=False, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error.msg.removesuffix(' at')} at character {error.pos}") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"invalid JSON: {name} is not a number")


def _unwrap(value: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form keeps the call under "function"."""
    return value["function"] if isinstance(value.get("function"), dict) else value


def _as_call(value: Any) -> Call | Malformed:
    value = _unwrap(value) if isinstance(value, dict) else {}
    if not isinstance(value.get("name"), str):
        return Malformed('it has no "name"')
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        try:
            arguments = _load(arguments) if arguments.strip() else None
        except ValueError as error:
            return Malformed(f'"arguments" must be an object ({error})')
    if not isinstance(arguments, dict | None):
        return Malformed('"arguments" must be an object')
    return Call(value["name"], arguments or {})
