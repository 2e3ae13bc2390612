"""A data file as problems, and the split into training and held-out problems."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrl.envs.data import columns
from fastrl.envs.data.cells import is_missing, missing_answers, with_decimal_points
from fastrl.envs.data.chat import is_chat, split_chat
from fastrl.envs.data.tables import read_table
from fastrl.types import Problem, Prompt


def read_problems(
    path: str | os.PathLike[str], *, prompt_column: str | None = None, answer_column: str | None = None
) -> list[Problem]:
    """Read a JSONL, JSON, CSV, TSV or Parquet file, one problem a row.

    Columns are found by their usual names unless given. `prompt_column` may list several, separated by
    commas, which are joined by a blank line. `Problem.columns` has every other column, and the answer once
    more as "answer" if the file has answers. Any fault is a ValueError that names the file and the line.
    """
    path = Path(path).expanduser()
    names = [*columns.PROMPT_NAMES, *columns.ANSWER_NAMES, *(prompt_column or "").split(",")]
    headings = {columns.fold(name) for name in names} - {""}
    table = read_table(path, lambda cell: columns.fold(cell) in headings)
    prompt_from = columns.prompt_columns(path.name, table.columns, prompt_column)
    others = [column for column in table.columns if column not in prompt_from]
    answer_from = columns.answer_column(path.name, table.columns if answer_column else others, answer_column)

    sources = [source for source, _ in table.rows]
    prompts, answers = [], []
    for source, cells in table.rows:
        prompt, reply = _prompt(source, cells, prompt_from)
        prompts.append(prompt)
        answers.append(cells.get(answer_from) if answer_from else _ground_truth(cells, reply))

    missing = [sources[index] for index in missing_answers(answers)]
    if missing and (answer_column or len(missing) < len(answers)):
        where = f" in column {answer_from!r}" if answer_from else ""
        raise ValueError(f"{missing[0]}: no answer{where} ({len(missing)} of {len(answers)} rows have none)")
    if table.delimiter:
        answers = with_decimal_points(sources, answers, table.delimiter)

    kept = [column for column in others if column != "answer"]
    return [
        Problem(prompt, {c: cells.get(c) for c in kept} | ({} if missing else {"answer": answer}), source)
        for (source, cells), prompt, answer in zip(table.rows, prompts, answers, strict=True)
    ]


def hold_out(problems: Sequence[Problem], count: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Split into (train, held_out), both in the given order, with every copy of a prompt on one side.

    `count` distinct prompts are held out, but at most a fifth of them (or one, of fewer than five).
    """
    if count < 0:
        raise ValueError(f"cannot hold out {count} prompts")
    # Ranking by a hash keeps the split the same when the file's rows are reordered.
    ranks = [hashlib.sha256(ascii((seed, _identity(p.prompt))).encode()).digest() for p in problems]
    distinct = sorted(set(ranks))
    if len(distinct) < 2:
        raise ValueError(
            f"the data has {len(distinct)} distinct prompt(s); training and evaluation need at least one each"
        )
    held = set(distinct[: min(count, max(1, len(distinct) // 5))])
    train = [problem for problem, rank in zip(problems, ranks, strict=True) if rank not in held]
    held_out = [problem for problem, rank in zip(problems, ranks, strict=True) if rank in held]
    return train, held_out


def _identity(prompt: Prompt) -> list[tuple[str, list[str]]]:
    # Text is sent as a user message, and a change of spacing does not make a new problem.
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [(message["role"], str(message.get("content")).split()) for message in messages]


def _prompt(source: str, cells: dict[str, Any], names: list[str]) -> tuple[Prompt, str | None]:
    parts = {name: cells[name] for name in names if not is_missing(cells.get(name))}
    if not parts:
        raise ValueError(f"{source}: the prompt is empty (column {', '.join(map(repr, names))})")
    prompt: Prompt
    if len(names) == 1 and (is_chat(parts[names[0]]) or columns.fold(names[0]) in columns.CHAT_NAMES):
        prompt, reply = split_chat(source, parts[names[0]])
        texts = [message["content"] for message in prompt]
    else:
        for name, part in parts.items():
            if not isinstance(part, str | int | float) or isinstance(part, bool):
                raise ValueError(f"{source}: the prompt column {name!r} must hold text, not {part!r:.60}")
        texts = [str(part) for part in parts.values()]
        prompt, reply = "\n\n".join(texts), None
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    if half := re.search("[\ud800-\udfff]", "".join(texts)):
        raise ValueError(f"{source}: the prompt holds half a character, {half[0]!a}")
    return prompt, reply


def _ground_truth(cells: dict[str, Any], default: Any) -> Any:
    """verl's files nest the answer."""
    nested = cells.get("reward_model")
    return nested.get("ground_truth", default) if isinstance(nested, dict) else default
