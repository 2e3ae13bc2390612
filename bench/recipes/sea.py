"""Win rate against the judge's queries, for SEA and its baselines. `--tune` runs the grid instead."""

import itertools
import sys
from statistics import fmean
from typing import Any

from bench.recipes import runs

TUNING_SEED = 100
GRID = [
    {"learning_rate": rate, "replay_updates": replay}
    for rate, replay in itertools.product([2.5e-4, 5e-4, 1e-3], [1, 4])
]
# Steps for about 640 queries: SEA gives three prompts in ten to its own reward model.
STEPS = {"offline": 40, "passive": 40, "best_arm": 55, "explore_exploit": 55}
TUNED = {"offline": (5e-4, 1), "passive": (1e-3, 4), "best_arm": (5e-4, 4), "explore_exploit": (1e-3, 1)}
VARIANTS: dict[str, dict[str, Any]] = {
    mode: {"sea_mode": mode, "steps": STEPS[mode], "learning_rate": rate, "replay_updates": replay}
    for mode, (rate, replay) in TUNED.items()
}
VARIANTS["best_arm unmixed"] = VARIANTS["best_arm"] | {"judge_share": 1.0, "steps": 40}
VARIANTS["passive runner-up"] = VARIANTS["passive"] | {"learning_rate": 5e-4}
TARGETS = (0.7, 0.8, 0.9, 0.95)

Curve = tuple[list[int], list[float]]


def curve(variant: str, seed: int, evaluations: int, **settings: Any) -> Curve:
    """Queries and win rates. The variants of a seed share one warm-up, and so one opponent."""
    start = runs.run("sea", "start", seed, steps=0, eval_size=0)[0]["out"] + "/start"
    every = settings["steps"] // evaluations
    _, metrics = runs.run("sea", variant, seed, model=start, sft_steps=0, eval_every=every, **settings)
    points = [line for line in metrics if "eval" in line]
    return [0, *(line["queries"] for line in points)], [0.5, *(line["eval"] for line in points)]


def tune() -> None:
    """The best point of the grid has the highest mean of its win rates halfway and at the end."""
    results: dict[str, list[Any]] = {mode: [] for mode in STEPS}
    for (mode, steps), (index, point) in itertools.product(STEPS.items(), enumerate(GRID)):
        _, rates = curve(f"grid-{mode}-{index}", TUNING_SEED, 2, sea_mode=mode, steps=steps // 2 * 2, **point)
        results[mode].append(point | {"win_rates": rates[1:]})
        print(mode, point, rates[1:], flush=True)
    runs.record("sea-grid", results)
    for mode, points in results.items():
        print("best for", mode, max(points, key=lambda point: fmean(point["win_rates"])))


def queries_to(target: float, queries: list[int], rates: list[float]) -> float | None:
    """Where the line between two evaluations first crosses `target`."""
    for (x0, y0), (x1, y1) in itertools.pairwise(zip(queries, rates, strict=True)):
        if y1 >= target:
            return x0 + (x1 - x0) * (target - y0) / (y1 - y0)
    return None


def main() -> None:
    curves = {
        name: [curve(name.replace(" ", "-"), seed, 10, **settings) for seed in runs.SEEDS]
        for name, settings in VARIANTS.items()
    }
    needed = {
        name: {str(target): [queries_to(target, *one) for one in seeds] for target in TARGETS}
        for name, seeds in curves.items()
    }
    runs.record("sea", {"curves": curves, "queries_to": needed})
    figure, panels = runs.panels(len(runs.SEEDS))
    for index, axes in enumerate(panels):
        one_seed = {name: seeds[index : index + 1] for name, seeds in curves.items()}
        runs.draw(axes, one_seed, title=f"seed {runs.SEEDS[index]}", xlabel="queries to the judge")
        axes.set_ylim(0, 1.02)
        axes.get_legend().remove()
    panels[0].set_ylabel("held-out win rate against the start")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    runs.save(figure, "sea")


if __name__ == "__main__":
    tune() if "--tune" in sys.argv else main()
