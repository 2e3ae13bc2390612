"""Running a recipe over seeds, and keeping and drawing what came of it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fastrl.train import load_config, train

ROOT = Path(__file__).parents[2]
SEEDS = (0, 1, 2)


def folder(recipe: str, variant: str, seed: int) -> Path:
    return ROOT / "runs" / "recipes" / recipe / f"{variant}-{seed}"


def run(
    recipe: str, variant: str, seed: int, **overrides: Any
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A run's summary, and its metrics by step. One that has finished already is not run again."""
    out = folder(recipe, variant, seed)
    summary = train(load_config(recipe, seed=seed, out=str(out), **overrides), resume=True, quiet=True)
    return summary, metrics(out)


def metrics(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def record(recipe: str, results: Mapping[str, Any]) -> None:
    """Keeps the figures that the docs quote."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    (ROOT / "bench" / "results" / f"{recipe}.json").write_text(json.dumps(rounded) + "\n")


def gain(after: Sequence[float], before: Sequence[float]) -> dict[str, float]:
    """The mean difference over the held-out problems, with its paired 95% interval."""
    differences = [new - old for new, old in zip(after, before, strict=True)]
    mean, half = fmean(differences), 1.96 * stdev(differences) / len(differences) ** 0.5
    return {"mean": mean, "low": mean - half, "high": mean + half}


def over_seeds(grades: Sequence[Sequence[float]]) -> list[float]:
    """Each held-out problem's mean grade."""
    return [*map(fmean, zip(*grades, strict=True))]


def verdict(untrained: Mapping[str, Sequence[float]], trained: Sequence[Sequence[float]]) -> dict[str, Any]:
    """The strongest baseline is chosen on the held-out problems themselves, which favours it."""
    strongest = max(untrained, key=lambda name: fmean(untrained[name]))
    return {
        "held_out": len(untrained[strongest]),
        "untrained": {name: fmean(grades) for name, grades in untrained.items()},
        "trained": [*map(fmean, trained)],
        "strongest": strongest,
        "gain": gain(over_seeds(trained), untrained[strongest]),
    }


def panels(count: int) -> tuple[Any, Sequence[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * count, 3.2), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def draw(
    axes: Any, curves: Mapping[str, Sequence[tuple[Sequence[float], Sequence[float]]]], **labels: str
) -> None:
    """A colour for each variant, and a line (x, y) for each of its seeds."""
    for index, (variant, seeds) in enumerate(curves.items()):
        for seed, (x, y) in enumerate(seeds):
            axes.plot(x, y, color=f"C{index}", linewidth=1.2, alpha=0.85, label=None if seed else variant)
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def save(figure: Any, recipe: str) -> None:
    figure.savefig(ROOT / "docs" / "plots" / f"{recipe}.png", dpi=110)
