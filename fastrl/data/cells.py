"""How exports spell "no value", true and false, and numbers with a decimal comma."""

import math
import re
from collections.abc import Sequence
from typing import Any

_NO_VALUE = {"", "NaN", "nan", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
_NO_NUMBER = {"n/a", "na", "null", "none", "-", "?"}  # among words, these may be real answers
_FLAG = re.compile(r"(true|yes|1(?:[.,]0+)?(?:e\+?0+)?)|false|no|0(?:[.,]0+)?(?:e\+?0+)?", re.IGNORECASE)

_QUANTITY = re.compile(  # a number, with any sign, currency and unit
    r"(?P<before>[-+\u2212\u2013$€£¥ ]{0,4})(?P<digits>\d(?:[.,]?\d|\s\d{3})*+)"
    r"(?P<after>(?:[eE][-+]?\d+)?\s*+(?:[^\W\d]|[%°$€£¥/. ])*+)"
)
_WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[.\s]\d{3})+)(?:,\d+)?")
_WITH_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[,\s]\d{3})+)(?:\.\d+)?")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in _NO_VALUE
    return value is None or value == [] or (isinstance(value, float) and not math.isfinite(value))


def is_blank(cell: Any) -> bool:
    """Unlike a missing number: "NaN" and "#N/A" are things that a model can say."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_flag(cell: Any) -> bool | None:
    """True or False for any spelling of them, 1 and 0 among those, and None for all else."""
    if isinstance(cell, str):
        return bool(flag[1]) if (flag := _FLAG.fullmatch(cell.strip())) else None
    return bool(cell) if isinstance(cell, int | float) and cell in (0, 1) else None


def missing_answers(answers: list[Any]) -> list[int]:
    """The indices of the rows without an answer."""
    texts = ["" if is_missing(answer) else str(answer).strip().lower() for answer in answers]
    real = [text for text in texts if text and text not in _NO_NUMBER]
    is_numeric = bool(real) and all(re.fullmatch(r"-?[\d.,]+", text) for text in real)
    return [index for index, text in enumerate(texts) if not text or (is_numeric and text in _NO_NUMBER)]


def with_decimal_points(
    sources: Sequence[str], column: list[Any], delimiter: str | None, what: str, *, may_list: bool
) -> list[Any]:
    """Turn 2,5 into 2.5 and 1.200 into 1200 where the column is written so, and refuse what could be either.

    Spreadsheets separate by semicolons exactly where the comma is the decimal mark. `may_list` says that 2,5
    could also be two numbers.
    """
    matches = [_QUANTITY.fullmatch(cell) if isinstance(cell, str) else None for cell in column]
    by_marks: dict[tuple[bool, bool], int] = {}  # (reads with a decimal comma, with a point) -> its first row
    for index, match in enumerate(matches):
        if match and re.search("[.,]", digits := match["digits"]):
            by_marks.setdefault(
                (bool(_WITH_COMMA.fullmatch(digits)), bool(_WITH_POINT.fullmatch(digits))), index
            )
    comma, point, either = (by_marks.get(marks) for marks in [(True, False), (False, True), (True, True)])

    def ambiguity(index: int) -> ValueError:
        cell = column[index]
        if index == either:
            readings = (
                f"{cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}; write it with no thousands mark"
            )
            readings += ", or with other than three decimals"
        else:
            readings = f"{_with_point(matches[index])} or the list {cell.replace(',', ', ')}; write either"
        return ValueError(f"{sources[index]}: the {what} {cell} could be {readings}")

    if comma is None:
        if either is not None and point is None and delimiter == ";":
            raise ambiguity(either)
        return column
    is_numeric = all(match or is_missing(cell) for match, cell in zip(matches, column, strict=True))
    if may_list and delimiter != ";" and not is_numeric:  # among formulas, 2,5 is a list
        return column
    if may_list and (delimiter != ";" or not is_numeric or point is not None):
        raise ambiguity(comma)
    if point is not None and either is not None:
        raise ambiguity(either)
    return [
        _with_point(match) if match and _WITH_COMMA.fullmatch(match["digits"]) else cell
        for match, cell in zip(matches, column, strict=True)
    ]


def _with_point(quantity: re.Match[str] | None) -> str:
    assert quantity
    return quantity["before"] + re.sub(r"[.\s]", "", quantity["digits"]).replace(",", ".") + quantity["after"]
