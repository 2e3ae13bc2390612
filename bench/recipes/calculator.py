"""Arithmetic with the calculator, and how much of the gain is the tool's."""

import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.recipes.runs import SEEDS, draw, folder, panels, record, save
from bench.recipes.variants import compare, curves
from fastrl.train import EvalConfig, evaluate

RECIPE = "calculator"
VARIANT = "dr_grpo"


def by_tool_use(run: Path) -> dict[str, dict[str, Any]]:
    """Before and after: held-out accuracy, the share of episodes with a call, and each kind's accuracy."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "episodes.jsonl")
        evaluate(EvalConfig(run=str(run), out=str(out)), quiet=True)
        episodes = [json.loads(line) for line in out.read_text().splitlines()]

    def figures(when: str) -> dict[str, Any]:
        played = [(e["metrics"]["tool_calls"] > 0, e["success"]) for e in episodes if e["when"] == when]
        columns = {
            "accuracy": [right for _, right in played],
            "calls": [called for called, _ in played],
            "accuracy_with_call": [right for called, right in played if called],
            "accuracy_without": [right for called, right in played if not called],
        }
        return {name: fmean(values) if values else None for name, values in columns.items()}

    return {when: figures(when) for when in ("before", "after")}


def main() -> None:
    runs = compare(RECIPE, {VARIANT: {}}, SEEDS)
    record(RECIPE, {"held_out": [by_tool_use(folder(RECIPE, VARIANT, seed)) for seed in SEEDS]})
    figure, (axes,) = panels(1)
    keys = {"calls in an episode": "env/tool_calls", "accuracy": "success"}
    draw(axes, {name: curves(runs, key, window=4)[VARIANT] for name, key in keys.items()}, xlabel="step")
    save(figure, RECIPE)


if __name__ == "__main__":
    main()
