"""Lists and objects that were written into a cell as text: by JSON, by Python, or by NumPy."""

import ast
import json
import re
import warnings
from typing import Any

from fastrl.data.limits import check_depth

# pandas writes Python's notation. `datasets` writes NumPy's, which has no commas and names its arrays.
_TOKEN = re.compile(
    r"""[\s,:]*+(?:
        (?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
      | (?P<skip>dtype=(?:'[^']*+'|\w++)|shape=\([\d, ]*+\))
      | (?P<call>(?:array|list|np\.\w++)\()
      | (?P<open>[\[({])
      | (?P<close>[\])}])
      | (?P<word>[-+\w.]++)
    )""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"None": None, "null": None, "True": True, "true": True, "False": False, "false": False}
_CLOSERS = {"[": "]", "{": "}"}


def parse_literal(source: str, text: str, what: str) -> Any:
    """The value that `text` spells. `what` is a plural that names it in errors, such as "the tools"."""
    try:
        try:
            value = json.loads(text, strict=False)
        except json.JSONDecodeError:
            value = _printed(text.strip())
    except RecursionError:
        raise ValueError(f"{source}: {what} are nested too deeply") from None
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{source}: {what} are not valid JSON, nor as Python prints them: {error}") from None
    check_depth(source, [value])
    return value


def _printed(text: str) -> Any:
    stack: list[tuple[str, list[Any]]] = [("", [])]  # what opened each level, and the items in it so far
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise ValueError(f"cannot read {text[position : position + 20]!r}")
        position = token.end()
        if opener := token["open"] or token["call"]:
            stack.append((opener, []))
        elif token["close"]:
            opener, items = stack.pop()
            if not stack or token["close"] != _CLOSERS.get(opener, ")"):
                raise ValueError(f"the {token['close']} at character {position} closes nothing")
            stack[-1][1].append(_closed(opener, items))
        elif not token["skip"]:
            stack[-1][1].append(_text(token["text"]) if token["text"] else _word(token["word"]))
    if len(stack) > 1:
        raise ValueError(f"a {stack[-1][0]} is never closed")
    if len(stack[0][1]) != 1:
        raise ValueError(f"there are {len(stack[0][1])} values, and no brackets around them")
    return stack[0][1][0]


def _closed(opener: str, items: list[Any]) -> Any:
    if opener == "{":
        keys = items[::2]
        if len(items) % 2 or any(isinstance(key, list | dict) for key in keys):
            raise ValueError("an object must hold keys with their values")
        return dict(zip(keys, items[1::2], strict=True))
    if len(opener) > 1 and len(items) != 1:
        raise ValueError(f"{opener}) must hold one value")
    return items[0] if len(opener) > 1 else items


def _text(token: str) -> str:
    if "\\" not in token:
        return token[1:-1]
    with warnings.catch_warnings(action="ignore"):  # an unknown escape keeps its backslash
        return str(ast.literal_eval(token.replace("\n", "\\n")))


def _word(token: str) -> Any:
    if token == "...":
        raise ValueError("NumPy left out a part (...) when this was written; export it as JSON or Parquet")
    if (word := token.removeprefix("np.").removesuffix("_")) in _WORDS:
        return _WORDS[word]
    try:
        return int(token) if token.lstrip("-+").isdigit() else float(token)
    except ValueError:
        raise ValueError(f"cannot read {token!r:.40}") from None
