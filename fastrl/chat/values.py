"""The arguments of tool calls, in the notations that models write. Each is read in linear time."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 32

_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.S)
_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+-]++")
_KEY = re.compile(r"[^\s,:=(){}\[\]]++(?: [^\s,:=(){}\[\]]++)*+")
_NUMBER = re.compile(r"-?\d++(\.\d*+)?([eE][-+]?\d++)?")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_RAW_QUOTE = '<|"|>'  # Gemma's, inside which nothing is escaped
# Some templates do not escape quotes, so one ends a string only where the string can end.
_STRINGS = {q: re.compile(rf"(?:[^{q}\\]++|\\.|{q}(?!\s*+(?:[,:)\]}}]|\Z)))*+{q}", re.S) for q in "'\""}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\x[0-9a-fA-F]{2}|\\.", re.S)
_ESCAPED = dict(zip("ntrbf\\/'\"", "\n\t\r\b\f\\/'\"", strict=True))


def json_extent(text: str, start: int) -> tuple[int, int]:
    """Where the bracket at `start` is closed (or the text ends), and the deepest nesting on the way."""
    depth = deepest = 0
    for token in _BRACKETS.finditer(text, start):
        depth += (token[0] in "{[") - (token[0] in "}]")
        deepest = max(deepest, depth)
        if depth <= 0:
            return token.end(), deepest
    return len(text), deepest


def load_json(source: str) -> Any:
    if json_extent(source, 0)[1] > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    try:
        # Not strict: models put real line breaks into strings of code.
        return json.loads(source, strict=False, parse_constant=_finite, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error.msg.removesuffix(' at')} at character {error.pos}") from None


def typed(raw: str, schema: Mapping[str, Any] | None) -> Any:
    """The value of an argument that is written without quotes, so that only its schema tells "7" from 7."""
    kinds = _kinds(schema)
    if kinds == {"string"}:
        return raw
    try:
        value, end = literal(raw, 0)
    except ValueError:
        return raw
    if raw[end:].strip() or isinstance(value, str):
        return raw
    return value if "string" not in kinds or _kind(value) & kinds else raw


def literal(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value at `at` in JSON's, Python's or Gemma's notation, and its end. Templates mix these."""
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
    at = skip_space(text, at)
    if text.startswith(_RAW_QUOTE, at):
        start = at + len(_RAW_QUOTE)
        if (end := text.find(_RAW_QUOTE, start)) < 0:
            raise ValueError("a string is not closed")
        return text[start:end], end + len(_RAW_QUOTE)
    if quoted := _STRINGS.get(text[at : at + 1]):
        if not (string := quoted.match(text, at + 1)):
            raise ValueError("a string is not closed")
        return _ESCAPE.sub(_unescaped, string[0][:-1]), string.end()
    if text.startswith("{", at):
        return members(text, at + 1, ":", "}", depth + 1)
    if text.startswith("[", at):
        items, at = [], skip_space(text, at + 1)
        while not text.startswith("]", at):
            item, at = literal(text, at, depth + 1)
            items.append(item)
            at = _next(text, at, "]")
        return items, at + 1
    word = _WORD.match(text, at)
    if word and word[0] in _CONSTANTS:
        return _CONSTANTS[word[0]], word.end()
    if word and (number := _NUMBER.fullmatch(word[0])):
        return _finite(word[0]) if any(number.groups()) else int(word[0]), word.end()
    raise ValueError(f"expected a value, not {text[at : at + 20]!r}")


def members(text: str, at: int, sign: str, closer: str, depth: int = 0) -> tuple[dict[str, Any], int]:
    """Names with `sign` and a value after each, up to `closer`, and where that ends."""
    found, at = {}, skip_space(text, at)
    while not text.startswith(closer, at):
        if text.startswith(("'", '"', _RAW_QUOTE), at):
            key, at = literal(text, at, depth)
        elif bare := _KEY.match(text, at):
            key, at = bare[0], bare.end()
        else:
            raise ValueError(f"expected a name, not {text[at : at + 20]!r}")
        if not text.startswith(sign, at := skip_space(text, at)):
            raise ValueError(f"expected {sign!r} after {key[:40]!r}")
        found[key], at = literal(text, at + 1, depth)
        at = _next(text, at, closer)
    return found, at + 1


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _next(text: str, at: int, closer: str) -> int:
    at = skip_space(text, at)
    if text.startswith(",", at):
        return skip_space(text, at + 1)
    if not text.startswith(closer, at):
        raise ValueError(f"expected ',' or {closer!r}, not {text[at : at + 20]!r}")
    return at


def _unescaped(escape: re.Match[str]) -> str:
    text = escape[0]
    if len(text) == 2:
        return _ESCAPED.get(text[1], text)
    return chr(int(text[2:], 16)) if text[1] == "x" else json.loads(f'"{text}"')


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    kind = schema.get("type") or []
    kinds = {kind} if isinstance(kind, str) else {*map(str, kind)}
    for value in schema.get("enum") or ():
        kinds |= _kind(value)
    return kinds.union(*map(_kinds, [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]))


def _kind(value: Any) -> set[str]:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return {names.get(type(value), "null"), *["number"] * (type(value) is int)}


def _finite(numeral: str) -> float:
    if not math.isfinite(number := float(numeral)):
        raise ValueError(f"invalid JSON: {numeral:.40} is not a finite number")
    return number
