"""Variants of a recipe that begin from the same warmed-up model."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from bench.recipes.runs import folder, run

Run = tuple[dict[str, Any], list[dict[str, Any]]]  # its summary and its metrics
TUNING_SEED = 100


def compare(
    recipe: str, variants: Mapping[str, Mapping[str, Any]], seeds: Sequence[int], **shared: Any
) -> dict[str, list[Run]]:
    """For each seed, the first variant makes the starting model, and the others borrow it."""
    runs: dict[str, list[Run]] = {variant: [] for variant in variants}
    for seed in seeds:
        start: dict[str, Any] = {}
        for variant, overrides in variants.items():
            runs[variant].append(run(recipe, variant, seed, **{**shared, **overrides, **start}))
            start = start or {"model": str(folder(recipe, variant, seed) / "start"), "sft_steps": 0}
    return runs


def tune(
    recipe: str, variants: Mapping[str, Mapping[str, Any]], rates: Sequence[float]
) -> dict[str, dict[float, float]]:
    """Each variant's final score at each learning rate."""
    grid = {
        f"{name}@{rate}": {**variants[name], "learning_rate": rate} for name in variants for rate in rates
    }
    runs = compare(recipe, grid, [TUNING_SEED])
    return {name: {rate: runs[f"{name}@{rate}"][0][0]["eval_after"] for rate in rates} for name in variants}


def curves(
    runs: Mapping[str, Sequence[Run]], key: str, window: int = 10
) -> dict[str, list[tuple[Sequence[float], Sequence[float]]]]:
    """A metric against the step, in means over `window` steps, for `runs.draw`."""

    def curve(metrics: list[dict[str, Any]]) -> tuple[Sequence[float], Sequence[float]]:
        known = [row for row in metrics if row.get(key) is not None]
        spans = [known[first : first + window] for first in range(0, len(known), window)]
        return [fmean(row["step"] for row in s) for s in spans], [fmean(row[key] for row in s) for s in spans]

    return {variant: [curve(metrics) for _, metrics in seeds] for variant, seeds in runs.items()}


def held_out(runs: Mapping[str, Sequence[Run]], *keys: str) -> dict[str, list[dict[str, list[float]]]]:
    """For each variant and seed, some figures as [before, after]."""
    return {
        variant: [{key: [s["before"].get(key), s["after"].get(key)] for key in keys} for s, _ in seeds]
        for variant, seeds in runs.items()
    }
