"""ReBN against REINFORCE and GRPO; then the discount's effect on turns per win."""

import json
from collections import defaultdict
from statistics import fmean
from typing import Any

from bench.recipes.runs import SEEDS, draw, folder, panels, record, save
from bench.recipes.variants import compare, curves, held_out, tune

RECIPE = "guess-number"
RATES = (2.5e-4, 7e-4)
TUNING_STEPS = 50
ALGORITHMS: dict[str, dict[str, Any]] = {
    "rebn": {},
    "reinforce": {"algorithm": "reinforce"},
    "grpo": {"algorithm": "grpo", "gamma": 1, "prompts_per_step": 8, "group_size": 8},
}
GENEROUS = {"max_turns": 10}  # enough to try every number
DISCOUNTS = {f"gamma={gamma}": {"gamma": gamma, "env_args": GENEROUS} for gamma in (0.9, 1)}


def turns_per_win(variant: str, seed: int) -> tuple[list[float], list[float]]:
    """In training, over each ten steps."""
    wins = defaultdict(list)
    for line in (folder(RECIPE, variant, seed) / "episodes.jsonl").read_text().splitlines():
        if (episode := json.loads(line))["success"]:
            wins[(episode["step"] - 1) // 10 * 10 + 5.5].append(len(episode["turns"]))
    return list(wins), [fmean(turns) for turns in wins.values()]


def main() -> None:
    tuning = tune(RECIPE, {name: x | {"steps": TUNING_STEPS} for name, x in ALGORITHMS.items()}, RATES)
    tuned = {
        name: ALGORITHMS[name] | {"learning_rate": max(scores, key=scores.__getitem__)}
        for name, scores in tuning.items()
    }
    runs = compare(RECIPE, tuned | DISCOUNTS, SEEDS)
    algorithms, discounts = ({name: runs[name] for name in names} for names in (ALGORITHMS, DISCOUNTS))
    figures = held_out(runs, "accuracy", "turns", "turns_per_win")
    record(RECIPE, {"tuning": tuning, "held_out": figures})

    figure, axes = panels(3)
    draw(axes[0], curves(algorithms, "success"), title="4 turns allowed", xlabel="step", ylabel="success")
    draw(axes[1], curves(discounts, "success"), title="10 turns allowed", xlabel="step", ylabel="success")
    turns = {variant: [turns_per_win(variant, seed) for seed in SEEDS] for variant in DISCOUNTS}
    draw(axes[2], turns, title="10 turns allowed", xlabel="step", ylabel="turns per win")
    save(figure, RECIPE)


if __name__ == "__main__":
    main()
