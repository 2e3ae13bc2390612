"""Columns that mark whole rows as not to be learnt."""

import warnings
from typing import Any

from fastrl.data import columns
from fastrl.data.cells import as_flag
from fastrl.data.tables import Table

NAMES = ("weight", "sample_weight", "kto_tag", "label")
_GRADED = ("answer", "solution", "target")  # beside these, a label is more often the class of the question


def unwanted_rows(table: Table, chosen: dict[str, list[str]]) -> list[bool]:
    """For each row, whether it is marked. The columns that say so are added to `chosen`."""
    unwanted = [False] * len(table.rows)
    unused = [name for name in table.columns if not any(name in names for names in chosen.values())]
    for name in filter(None, (columns.first_of(table.name, unused, [wanted]) for wanted in NAMES)):
        cells = table.column(name)
        marked = [as_flag(cell) is False for cell in cells]
        if not any(marked):
            continue
        if columns.fold(name) == "label" and not _says_good_or_bad(cells, chosen):
            if all(as_flag(cell) is not None for cell in cells):
                warnings.warn(
                    f"fastrl: {table.rows[marked.index(True)][0]}: {name} is taken for a class, so rows "
                    "where it is 0 or false are learnt too; if it marks bad answers, rename it to weight",
                    stacklevel=2,
                )
            continue
        unwanted = [a or b for a, b in zip(unwanted, marked, strict=True)]
        chosen.setdefault("mark", []).append(name)
    return unwanted


def _says_good_or_bad(labels: list[Any], chosen: dict[str, list[str]]) -> bool:
    """As in TRL's unpaired preferences. A label of 0 or 1 does so only beside TRL's own `completion`."""
    completion = [columns.fold(name) for name in chosen.get("completion", _GRADED)]
    given = [label for label in labels if label not in (None, "")]
    if any(as_flag(label) is None for label in given) or any(name in _GRADED for name in completion):
        return False
    return completion == ["completion"] or all(str(label).lower() in ("true", "false") for label in given)
