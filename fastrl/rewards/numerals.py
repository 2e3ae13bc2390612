"""Plain numbers in text, read exactly and without sympy."""

import functools
import re
from collections import deque
from fractions import Fraction
from typing import NamedTuple

_NUMBER = r"""
    (?=[-\d.\\])                                        # skips prose quickly
    (?P<minus>(?<![A-Za-z\d)}\]%-])(?<!\d\ )-[$€£]?)?   # after an operand it is a subtraction
    (?:
        (?:(?<![\d.])(?P<whole>\d+)\ ?)?\\[dt]?frac\ ?(?:\{(?P<top>-?\d+)\}|(?P<top1>\d))
            \ ?(?:\{(?P<bottom>\d+)\}|(?P<bottom1>\d))
      | (?<![A-Za-z\d_^])(?<![_^]\{)(?<!sqrt\{)         # not part of a name, a power or a root
        (?:(?P<whole1>\d+)\ (?=\d{1,2}/\d))?
        (?:
            (?P<digits>[1-9]\d{0,2}(?:(?:,\d{3})+|(?:\ \d{3})+)(?!\d)(?:\.\d+)?)
          | (?<!\d,)(?P<comma>\d++,\d++)(?![.,]\d)      # a decimal comma
          | (?P<digits1>\d+(?:\.\d+)?|(?<![.)])\.\d+)
        )
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|[*x\u00d7])\ ?10\^\{?)(?P<exponent>[-+]?\d{1,3})(?!\d)\}?)?
        (?:\ ?/\ ?(?P<divisor>\d+(?:,\d{3}(?!\d))*(?:\.\d+)?))?
    )
    (?:\ (?P<scale>hundred|thousand|[mb]illion)\b)?
    (?P<percent>\ ?(?:\\?%|percent(?:age)?\b|pct\b))?
"""
# Words that change a number's value or offer a second one, so they cannot be dropped like a unit.
_FUNCTIONS = "sqrt|sin|cos|tan|ln|log"
_NOT_UNITS = rf"(?!(?:{_FUNCTIONS}|pi|[xyz]+|or|not|squared|cubed|hundred|thousand|[mb]illion|[ap]m)\b)"
_UNIT = r"(?:[A-Za-z]{2,}+|[mgs]\b)(?:\ ?\^\{?[23]\}?|[²³])?"
_UNITS = rf"(?:°|\ ?\^\{{?\\circ\}}?|\ ?[€£])?(?:\ +{_NOT_UNITS}{_UNIT}(?:/(?:{_UNIT}|h))?)*"
_ANYWHERE = re.compile(_NUMBER, re.VERBOSE)
_ALONE = re.compile(rf"(?:[A-Za-z]\ ?=\ ?)?[+$€£]?\ ?{_NUMBER}{_UNITS}", re.VERBOSE)
_GOES_ON = re.compile(r"\^\{?-?\d|[²³]|[abnxyz]\b| ?(?:\\sqrt|\\pi\b|[√π])")
# What stands before a number that is only the last of a sum, a range or a list, or is an argument or a bound.
_GOES_BEFORE = re.compile(
    r"(?:\d\)? ?(?:[-+*\u00d7÷·]|\\times|\\cdot) ?|\d%?,? or \$?|\d(?:, ?| and )\d+(?:,|,? and) ?"
    rf"|(?:√|±|\b(?:{_FUNCTIONS}))[ (]?|\bis (?:(?:less|more|greater) than|between \S+ and) \$?"
    r"|(?<![<\w/])[a-z] ?[<>≤≥≠]=? ?|\d:)$"
)
_SCALES = {None: 1, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SPELLINGS = {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\uff0e": ".", "\\!": "", "\\$": "$"}
_LATEX_COMMA = re.compile(r" ?\{ ?, ?\}|,\\! ?")
_SIGN_IN_WORDS = re.compile(r"(?:(?<=\bis )|^)(?:negative|minus) (?=\d)", re.IGNORECASE)
_THIN_SPACE = re.compile(r"(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")


class Number(NamedTuple):
    value: Fraction
    percent: bool = False

    def matches(self, other: "Number") -> bool:
        """50% matches 50 and 0.5. A rounded decimal needs six places, as in math-verify."""
        if _close(self.value, other.value):
            return True
        return self.percent != other.percent and _close(self._scaled(), other._scaled())

    def _scaled(self) -> Fraction:
        return self.value / 100 if self.percent else self.value


@functools.lru_cache(maxsize=256)
def only_number(text: str) -> Number | None:
    """The number that `text` is, apart from "x =", a currency sign and units."""
    return _read(_ALONE.fullmatch(_respell(text)))


def last_numeral(text: str) -> str | None:
    """The last number as it is written, and None if it is only a part of an expression or a list."""
    text = _respell(text)
    for last in deque(_ANYWHERE.finditer(text), maxlen=1):
        is_part = _GOES_BEFORE.search(text, max(0, last.start() - 40), last.start())
        return None if is_part or _GOES_ON.match(text, last.end()) else last[0]
    return None


def last_number(text: str) -> Number | None:
    return only_number(last_numeral(text) or "")


def _close(a: Fraction, b: Fraction) -> bool:
    if a.denominator == 1 or b.denominator == 1:
        return a == b
    return abs(a - b) * 1_000_000 < min(Fraction(1), 100 * abs(a))  # relative for tiny numbers


def _respell(text: str) -> str:
    text = _LATEX_COMMA.sub(",", text)
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return _THIN_SPACE.sub(",", _SIGN_IN_WORDS.sub("-", text))


def _read(match: re.Match[str] | None) -> Number | None:
    if match is None:
        return None
    try:
        digits = re.sub("[, ]", "", match["digits"] or match["digits1"] or "")
        if digits := digits or (match["comma"] or "").replace(",", "."):
            value = Fraction(f"{digits}e{match['exponent'] or 0}")
            if match["divisor"]:
                value /= Fraction(match["divisor"].replace(",", ""))
        else:
            value = Fraction(int(match["top"] or match["top1"]), int(match["bottom"] or match["bottom1"]))
        if whole := match["whole"] or match["whole1"]:
            value += int(whole)
    except (ZeroDivisionError, ValueError):  # ValueError: more digits than Python converts
        return None
    value *= _SCALES[match["scale"]]
    return Number(-value if match["minus"] else value, match["percent"] is not None)
