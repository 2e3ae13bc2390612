"""Which columns hold the prompt and the answer."""

import re
from collections.abc import Sequence

# In order of preference.
CHAT_NAMES = ("messages", "conversation", "conversations")
PROMPT_NAMES = ("prompt", "question", "problem", "messages", "instruction", "query", "input", *CHAT_NAMES[1:])
ANSWER_NAMES = ("answer", "final_answer", "ground_truth", "solution", "target", "label", "output")
# Data sets that spread a prompt over two columns, where either half alone cannot be answered.
PAIRS = (("body", "question"), ("context", "question"), ("passage", "question"), ("instruction", "input"))


def fold(name: str) -> str:
    """The spelling under which "Ground Truth", "groundTruth" and "ground_truth" are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def prompt_columns(file: str, columns: Sequence[str], requested: str | None) -> list[str]:
    if requested is not None:
        names = [requested] if requested in columns else requested.split(",")
        return [_require(file, columns, name, "--prompt-column") for name in names]
    for name in PROMPT_NAMES:
        if column := _find(file, columns, name, "--prompt-column"):
            for pair in (pair for pair in PAIRS if name in pair):
                first, second = (_find(file, columns, half, "--prompt-column") for half in pair)
                if first and second:
                    return [first, second]
            return [column]
    raise ValueError(f"{file}: no prompt column among {listed(columns)}; name one with --prompt-column")


def answer_column(file: str, columns: Sequence[str], requested: str | None) -> str | None:
    return first_of(file, columns, ANSWER_NAMES, "--answer-column", requested)


def first_of(
    file: str, columns: Sequence[str], names: Sequence[str], flag: str = "", requested: str | None = None
) -> str | None:
    if requested is not None:
        return _require(file, columns, requested, flag)
    return next(filter(None, (_find(file, columns, name, flag) for name in names)), None)


def _require(file: str, columns: Sequence[str], name: str, flag: str) -> str:
    column = name.strip() if name.strip() in columns else _find(file, columns, name, flag)
    if column is None:
        raise ValueError(f"{file}: no column {name!r} for {flag}; the columns are {listed(columns)}")
    return column


def _find(file: str, columns: Sequence[str], name: str, flag: str) -> str | None:
    found = [column for column in columns if fold(column) == fold(name)]
    if len(found) > 1:
        advice = f"choose one with {flag}" if flag else "rename one"
        raise ValueError(f"{file}: {listed(found)} could each be the {name}; {advice}")
    return found[0] if found else None


def listed(columns: Sequence[str]) -> str:
    return ", ".join(f"{column!r:.40}" for column in columns)
