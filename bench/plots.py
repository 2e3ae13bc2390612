"""The report's plots. Each returns whether there was anything to draw."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from fastrl.bench import report
from fastrl.bench.results import Result
from fastrl.bench.suite import RECIPES

COLOURS = {"fastrl": "#1f6fb5", "peer": "#9aa0a6", "compiled": "#e69f00"}
Cases = dict[str, Result]


def _of(cases: Cases, *groups: str) -> Cases:
    return {name: cases[name] for name, r in RECIPES.items() if r.group in groups and name in cases}


def _timed(result: Result, *roles: str) -> dict[str, Result]:
    return {name: e for name, e in result["contenders"].items() if e["status"] == "ok" and e["role"] in roles}


def _tidy(axes: Any, names: list[str], label: str = "") -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)


def _save(figure: Figure, path: Path) -> bool:
    figure.savefig(path, dpi=110, metadata={"Software": None})
    return True


def ops(cases: Cases, path: Path) -> bool:
    chosen = _of(cases, "ops", "small")
    ratios = {
        role: [min((e.get("ratio", 0) for e in _timed(r, role).values()), default=0) for r in chosen.values()]
        for role in ("peer", "compiled")
    }
    labels = {"peer": "fastest peer", "compiled": "torch.compile"}
    return _pairs(
        list(chosen), ratios, labels, 1, "time over fastrl's (right of the line: fastrl is faster)", path
    )


def scaling(cases: Cases, path: Path) -> bool:
    names, growth = [], {"fastrl": list[float](), "peer": list[float]()}
    for name, result in _of(cases, "scaling").items():
        if RECIPES[name].grown and (base := cases.get(name.partition("-10x-")[0])):
            names.append(name.removeprefix("scale-").replace("-10x-", ", 10x "))
            for role, values in growth.items():
                before, after = _timed(base, role), _timed(result, role)
                best = min(before, key=lambda n: before[n]["seconds"], default="")
                values.append(after[best]["seconds"] / before[best]["seconds"] if best in after else 0)
    labels = {"fastrl": "fastrl", "peer": "fastest peer"}
    return _pairs(names, growth, labels, 10, "growth of time (the line is linear growth)", path)


def _pairs(
    names: list[str],
    series: dict[str, list[float]],
    labels: dict[str, str],
    line: float,
    axis: str,
    path: Path,
) -> bool:
    """Two bars for each name, from `line` on a log scale. A value of 0 is missing."""
    if not names:
        return False
    figure = Figure((8, 0.36 * len(names) + 1.1), layout="constrained")
    axes = figure.subplots()
    for offset, (role, values) in zip((-0.2, 0.2), series.items(), strict=True):
        shown = {row + offset: value for row, value in enumerate(values) if value}
        widths = [value - line for value in shown.values()]
        bars = axes.barh(list(shown), widths, 0.38, left=line, color=COLOURS[role], label=labels[role])
        axes.bar_label(bars, [f"{report.figure(value)}x" for value in shown.values()], padding=3, fontsize=8)
    spanned = [line, *(value for values in series.values() for value in values if value)]
    axes.set_xscale("log")
    axes.set_xlim(min(spanned) / 1.6, max(spanned) * 1.6)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(line, color="black", linewidth=0.8)
    _tidy(axes, names, axis)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _save(figure, path)
