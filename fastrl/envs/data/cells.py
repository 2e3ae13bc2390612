"""How exports spell "no value", and numbers with a decimal comma."""

import math
import re
from typing import Any

_NO_VALUE = {"", "NaN", "nan", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
_NO_NUMBER = {"n/a", "na", "null", "none", "-", "?"}  # among words, these may be real answers
_COMMA_DECIMAL = re.compile(r"-?(?:\d+|\d{1,3}(?:[.\s]\d{3})+)(?:,\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in _NO_VALUE
    return value is None or value == [] or (isinstance(value, float) and not math.isfinite(value))


def missing_answers(answers: list[Any]) -> list[int]:
    """The indices of the rows without an answer."""
    texts = ["" if is_missing(answer) else str(answer).strip().lower() for answer in answers]
    real = [text for text in texts if text and text not in _NO_NUMBER]
    is_numeric = bool(real) and all(re.fullmatch(r"-?[\d.,]+", text) for text in real)
    return [index for index, text in enumerate(texts) if not text or (is_numeric and text in _NO_NUMBER)]


def with_decimal_points(sources: list[str], answers: list[Any], delimiter: str) -> list[Any]:
    """Turn 2,5 into 2.5 in a column of numbers, or refuse where the comma could mean something else."""
    if not all(isinstance(answer, str) and _COMMA_DECIMAL.fullmatch(answer) for answer in answers):
        return answers
    commas = [(source, answer) for source, answer in zip(sources, answers, strict=True) if "," in answer]
    decimals = [(source, answer) for source, answer in commas if not _THOUSANDS.fullmatch(answer)]
    # Spreadsheets separate by semicolons exactly where the comma is the decimal mark.
    if decimals and delimiter == ";":
        return [re.sub(r"[.\s]", "", answer).replace(",", ".") for answer in answers]
    if decimals or (commas and delimiter == ";"):
        source, answer = (decimals or commas)[0]
        other = f"the list {answer.replace(',', ', ')}" if decimals else answer.replace(",", "")
        raise ValueError(
            f"{source}: the answer {answer} could be {answer.replace(',', '.')} or {other}; write either"
        )
    return answers
