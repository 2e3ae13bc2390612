"""The ways in which a row says which of its answers is better."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastrl.data import columns
from fastrl.data.cells import is_blank, with_decimal_points
from fastrl.data.dialogue import as_list, as_part
from fastrl.data.messages import read_messages
from fastrl.data.tables import Cells, Table
from fastrl.rewards.answers import Answer

# Answers and their scores, which are None if the comparison was skipped.
Verdict = tuple[list[Answer], list[float] | None]
Layout = Callable[[str, Cells], Verdict]

MAX_ANSWERS = 256  # to one prompt: every two of them are compared
CHOSEN = (
    "chosen",
    "chosen_response",
    "response_chosen",
    "text_chosen",
    "preferred",
    "accepted",
    "response_j",
    "preferred_output",
)
REJECTED = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "text_rejected",
    "dispreferred",
    "response_k",
    "non_preferred_output",
)
SIDES = [
    (f"{stem}_{first}", f"{stem}_{second}")
    for stem in ("response", "answer", "completion", "output", "conversation")
    for first, second in ("ab", "01", "12")
]
WINNER = ("winner", "better_response_id", "preference", "preferred", "choice", "label")
LISTS = ("ranking", "ranked", "answers", "responses", "completions", "candidates")
TEXT = ("text", "response", "answer", "completion", "output", "content", "messages")
SCORE = ("score", "scores", "reward", "rewards", "rating", "ratings", "overall_score")
RANK = ("rank", "ranks")
NAMES = (*CHOSEN, *LISTS, *SCORE, *RANK, *(first for first, _ in SIDES))
LABEL_VERSION, LABEL_COLUMNS = 1, {"version", "source", "prompt", "chosen", "rejected", "probability"}


def holds_labels(names: Sequence[str]) -> bool:
    return {*names} >= LABEL_COLUMNS


def find_layout(
    file: str, all_names: Sequence[str], prompt: Sequence[str], chosen: str | None, rejected: str | None
) -> tuple[Layout, dict[str, list[str]]]:
    """The reader of a row, and its columns by their use. `prompt` names the columns that are taken."""
    names = [name for name in all_names if name not in prompt]

    def find(*wanted: str) -> str | None:
        return columns.first_of(file, names, wanted)

    if holds_labels(all_names):
        if chosen not in (None, "chosen") or rejected not in (None, "rejected"):
            raise ValueError(f"{file} holds a judge's labels: give no --chosen-column or --rejected-column")
        return label, {"answers": ["chosen", "rejected"], "verdict": ["probability"]}
    better = columns.first_of(file, names, CHOSEN, "--chosen-column", chosen)
    worse = columns.first_of(file, names, REJECTED, "--rejected-column", rejected)
    if better and worse:
        return partial(_pair, better, worse), {"chosen": [better], "rejected": [worse]}
    if chosen is None and rejected is None:
        for first, second in SIDES:
            if (a := find(first)) and (b := find(second)) and (winner := find(*WINNER)):
                return partial(_sides, a, b, winner), {"answers": [a, b], "verdict": [winner]}
        scores = find(*SCORE, *RANK)
        if answers := find(*LISTS):
            return partial(_ranking, answers, scores), {
                "answers": [answers],
                "scores": [scores] if scores else [],
            }
        if scores and (text := find(*TEXT)):
            return scored_answer, {"answer": [text], "score": [scores]}
    raise ValueError(
        f"{file}: no pairs or rankings among {columns.listed(all_names)}; "
        "name the columns with --chosen-column and --rejected-column"
    )


def label(source: str, cells: Cells) -> Verdict:
    """A line that a judge's `LabelStore` wrote. Its text is a model's, and so is never parsed."""
    if str(version := cells.get("version")) != str(LABEL_VERSION):
        raise ValueError(f"{source}: the label has version {version!r:.20}, and this fastrl reads 1")
    sides = (cells.get("chosen"), cells.get("rejected"))
    answers = [side if isinstance(side, str) else read_messages(source, side) for side in sides]
    if is_blank(cells.get("probability")):
        return answers, None
    probability = _number(source, cells["probability"])
    return answers, [probability, 1 - probability]


def scored_answer(source: str, cells: Cells) -> Verdict:
    """One answer, in a row or in a list's item."""
    text, score = (columns.first_of(source, list(cells), names) for names in (TEXT, (*SCORE, *RANK)))
    if not (text and score):
        raise ValueError(
            f'{source}: expected an answer like {{"text": "...", "score": 3}}, not {cells!r:.60}'
        )
    return [as_part(source, cells[text])], [_sign(score) * _number(source, cells[score])]


def with_plain_scores(table: Table, name: str) -> Table:
    """Only the whole column tells whether 1.200 is more than 4,5."""
    sources = [source for source, _ in table.rows]
    scores = with_decimal_points(sources, table.column(name), table.delimiter, "score", may_list=False)
    return table.with_column(name, scores)


def _pair(better: str, worse: str, source: str, cells: Cells) -> Verdict:
    return [as_part(source, cells.get(name)) for name in (better, worse)], [1, 0]


def _sides(a: str, b: str, winner: str, source: str, cells: Cells) -> Verdict:
    answers, said = [as_part(source, cells.get(name)) for name in (a, b)], cells.get(winner)
    if is_blank(said):
        return answers, None
    word = columns.fold(str(said)).removesuffix(".0")
    if word.startswith(("tie", "draw", "both", "neither")):
        return answers, [0, 0]
    spellings = [(name, name[-1], f"model{name[-1]}") for name in map(columns.fold, (a, b))]
    if not any(word in side for side in spellings):
        raise ValueError(f"{source}: {winner} must be {a[-1]}, {b[-1]} or tie, not {said!r:.40}")
    return answers, [word in side for side in spellings]


def _ranking(column: str, score_column: str | None, source: str, cells: Cells) -> Verdict:
    items = as_list(source, cells.get(column), "the answers")
    given = as_list(source, cells.get(score_column), "the scores") if score_column else []
    records = [item for item in items if isinstance(item, dict) and all(isinstance(key, str) for key in item)]
    if records and len(records) == len(items) and not given and _is_scored(source, records[0]):
        verdicts = [scored_answer(source, record) for record in records]
        return [answers[0] for answers, _ in verdicts], [scores[0] for _, scores in verdicts if scores]
    answers = [as_part(source, _unwrapped(item) if given else item) for item in items]
    if not score_column:
        return answers, [-place for place in range(len(answers))]
    if len(given) != len(answers):
        raise ValueError(f"{source}: {len(answers)} answers, but {len(given)} values in {score_column}")
    given = with_decimal_points([source] * len(given), given, None, "score", may_list=False)
    return answers, [_sign(score_column) * _number(source, score) for score in given]


def _is_scored(source: str, record: Cells) -> bool:
    """Anything but a bare chat message should be."""
    return bool(columns.first_of(source, list(record), (*SCORE, *RANK))) or not record.keys() & {
        "role",
        "from",
    }


def _unwrapped(item: Any) -> Any:
    is_record = isinstance(item, dict) and "role" not in item
    return next((item[name] for name in TEXT if name in item), item) if is_record else item


def _sign(name: str) -> int:
    return -1 if columns.fold(name) in RANK else 1


def _number(source: str, cell: Any) -> float:
    if isinstance(cell, str):  # 2,5; but 1,250 could be either
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
        cell = re.sub(r"^(-?\d+),(?!\d{3}$)(?=\d+$)", r"\1.", cell)
        cell = cell.replace(",", "") if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+\.\d+", cell) else cell
    try:
        if math.isfinite(number := float(cell)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{source}: a score must be a number such as 2.5, not {cell!r:.40}")
