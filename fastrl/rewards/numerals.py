"""Plain numbers in text, read exactly and without sympy."""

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
        (?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![.)])\.\d+)
        (?P<exponent>[eE][-+]?\d{1,3}(?!\d))?
        (?:\ ?/\ ?(?P<divisor>\d+(?:,\d{3}(?!\d))*(?:\.\d+)?))?
    )
    (?P<percent>\ ?(?:\\?%|percent\b))?
"""
# Words that change a number's value or offer a second one, so they cannot be dropped like a unit.
_NOT_UNITS = r"(?!(?:pi|sqrt|sin|cos|tan|ln|log|or|squared|cubed|hundred|thousand|[mb]illion|[ap]m)\b)"
_UNITS = rf"(?:°|\^\{{?\\circ\}}?)?(?:\ +{_NOT_UNITS}[A-Za-z]{{2,}}(?:\^\{{?[23]\}}?)?)*"
_ANYWHERE = re.compile(_NUMBER, re.VERBOSE)
_ALONE = re.compile(rf"(?:[A-Za-z]\ ?=\ ?)?[+$€£]?\ ?{_NUMBER}{_UNITS}", re.VERBOSE)
_GOES_ON = re.compile(r"\^\{?-?\d| ?(?:\\sqrt|\\pi\b|[√π]|(?:hundred|thousand|[mb]illion)\b)")
_SPELLINGS = {"\u2212": "-", "\u2013": "-", "{,}": ",", "\\!": "", "\\$": "$"}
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


def only_number(text: str) -> Number | None:
    """The number that `text` is, apart from "x =", a currency sign and units."""
    return _read(_ALONE.fullmatch(_respell(text)))


def last_number(text: str) -> Number | None:
    """None too if that number only begins a larger expression."""
    text = _respell(text)
    last = deque(_ANYWHERE.finditer(text), maxlen=1)
    return _read(last[0]) if last and not _GOES_ON.match(text, last[0].end()) else None


def _close(a: Fraction, b: Fraction) -> bool:
    if a.denominator == 1 or b.denominator == 1:
        return a == b
    return abs(a - b) * 1_000_000 < min(Fraction(1), 100 * abs(a))  # relative for tiny numbers


def _respell(text: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return _THIN_SPACE.sub(",", text)


def _read(match: re.Match[str] | None) -> Number | None:
    if match is None:
        return None
    try:
        if match["digits"]:
            value = Fraction(match["digits"].replace(",", "") + (match["exponent"] or ""))
            if match["divisor"]:
                value /= Fraction(match["divisor"].replace(",", ""))
        else:
            value = Fraction(int(match["top"] or match["top1"]), int(match["bottom"] or match["bottom1"]))
        if whole := match["whole"] or match["whole1"]:
            value += int(whole)
    except (ZeroDivisionError, ValueError):  # ValueError: more digits than Python converts
        return None
    return Number(-value if match["minus"] else value, match["percent"] is not None)
