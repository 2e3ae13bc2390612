"""What a score matrix says. Row 0 is the starting model, row i follows stage i, and a column is a task."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fastrl.methods.continual.tables import table

FIGURES = ("forgetting", "backward_transfer", "forward_transfer")


def transfer(scores: Sequence[Sequence[float]]) -> dict[str, float | None]:
    start, *rows = scores
    if len(rows) < 2:
        return dict.fromkeys(FIGURES)
    earlier, later, final = range(len(rows) - 1), range(1, len(rows)), rows[-1]
    return {
        "forgetting": fmean(max(row[task] for row in rows[task:-1]) - final[task] for task in earlier),
        "backward_transfer": fmean(final[task] - rows[task][task] for task in earlier),
        "forward_transfer": fmean(rows[task - 1][task] - start[task] for task in later),
    }


def as_text(summary: Mapping[str, Any]) -> str:
    names = [stage["name"] for stage in summary["stages"]]
    labels = ["start", *(f"after {name}" for name in names)]
    rows = [[label, *(f"{x:.3f}" for x in row)] for label, row in zip(labels, summary["scores"], strict=True)]
    figures = [f"{name.replace('_', ' ')} {summary[name]:+.3f}" for name in FIGURES if len(names) > 1]
    return f"{table([['held-out score', *names], *rows])}\n{', '.join(figures)}".rstrip()
