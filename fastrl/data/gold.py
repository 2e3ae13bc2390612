"""The gold answers of problems: in a column, inside verl's `reward_model`, or in a chat's reply."""

import contextlib
import re
import warnings
from typing import Any

from fastrl.data import columns
from fastrl.data.cells import is_missing, missing_answers, with_decimal_points
from fastrl.data.literals import parse_literal
from fastrl.data.padding import is_padded, without_nulls
from fastrl.data.tables import Table

NESTED, REPLY = "reward_model.ground_truth", "the last reply"
# A list of texts, an object, or numbers with no commas. [1, 2] may as well be an interval.
_WRITTEN_OUT = re.compile(r"""[\[{]\s*(?:["'{]|np\.)|\[\s*-?[\d.]+(?:\s+-?[\d.]+)+\s*\]$""")
_NUMBERS = re.compile(r"\[-?[\d.]+(?:, -?[\d.]+)*\]")


def find_column(table: Table, unused: list[str], requested: str | None) -> str | None:
    """Merged data sets have columns with nothing in them, which do not count."""
    if requested:
        return columns.answer_column(table.name, table.columns, requested)
    filled = [name for name in unused if not all(map(is_missing, table.column(name)))]
    return columns.answer_column(table.name, filled, None)


def stated_answers(table: Table, column: str | None, *, required: bool) -> tuple[list[Any], list[str]]:
    """Each row's answer, from the column or else from verl's, and the places that gave any."""
    answers: list[Any] = table.column(column) if column else [None] * len(table.rows)
    truths = [] if required else _ground_truths(table)
    gaps = [i for i, truth in enumerate(truths) if is_missing(answers[i]) and not is_missing(truth)]
    for index in gaps:
        answers[index] = truths[index]
    return answers, ([column] if column else []) + ([NESTED] if gaps else [])


def checked(table: Table, answers: list[Any], places: list[str], *, required: bool) -> list[Any]:
    """One answer a row, as it was before a spreadsheet or a CSV writer spelt it, or none at all."""
    sources = [source for source, _ in table.rows]
    if missing := [sources[index] for index in missing_answers(answers)]:
        if not required and len(missing) == len(answers):
            return []
        where = "" if places == [REPLY] else f" in column {places[0]!r}"
        raise ValueError(f"{missing[0]}: no answer{where} ({len(missing)} of {len(answers)} rows have none)")
    # What stood inside a list or an object was not touched by the spreadsheet.
    if table.delimiter and places[0] in table.columns:
        _check_spreadsheet(table, answers)
        answers = with_decimal_points(sources, answers, table.delimiter, "answer", may_list=True)
        answers = [_as_written(answer) for answer in answers]
        if all(isinstance(answer, str) and _NUMBERS.fullmatch(answer) for answer in answers):
            warnings.warn(
                f"fastrl: {sources[0]}: the answer {answers[0]} is read as one text, such as an interval; "
                "for a list of alternatives, put each in quotes, or save the file as JSON",
                stacklevel=2,
            )
    return answers


def _check_spreadsheet(table: Table, answers: list[Any]) -> None:
    """In a column of numbers, a sum below it or an accountant's minus would pass for an answer."""
    if not all(re.fullmatch(r"[-(]?[\d.,]+[-)]?", str(answer)) for answer in answers):
        return
    has_plain = any(str(answer)[-1].isdigit() for answer in answers)
    for (source, _), answer in zip(table.rows, answers, strict=True):
        if has_plain and re.fullmatch(r"\([\d.]+\)|[\d.,]+-", str(answer)):
            digits = str(answer).strip("(-)")
            raise ValueError(f"{source}: the answer {answer} could be -{digits} or {digits}; write either")
    source, last = table.rows[-1]
    if re.fullmatch(r"(?i)(?:grand )?(?:totals?|sum):?", next(iter(last.values()))):
        raise ValueError(f"{source}: this row is the spreadsheet's total and not a problem; delete it")


def _ground_truths(table: Table) -> list[Any]:
    if NESTED in table.columns:  # flattened
        return table.column(NESTED)
    nested = [_as_written(cell) for cell in table.column("reward_model")]
    truths = [cell.get("ground_truth") if isinstance(cell, dict) else None for cell in nested]
    return without_nulls(truths) if is_padded(truths) else truths


def _as_written(cell: Any) -> Any:
    """The list or object that a CSV writer turned into this text, or else the cell itself."""
    if isinstance(cell, str) and _WRITTEN_OUT.match(cell):
        with contextlib.suppress(ValueError):
            return parse_literal("", cell, "")
    return cell
