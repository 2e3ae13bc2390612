"""ReBN against REINFORCE and GRPO; then the discount's effect on turns per win."""

from typing import Any

from bench.recipes.runs import SEEDS, draw, panels, record, save
from bench.recipes.variants import compare, curves, held_out, tune

RECIPE = "guess-number"
RATES = (7e-4, 2e-3, 5e-3)
ALGORITHMS: dict[str, dict[str, Any]] = {
    "rebn": {},
    "reinforce": {"algorithm": "reinforce"},
    "grpo": {"algorithm": "grpo", "gamma": 1, "prompts_per_step": 8, "group_size": 8},
}
DISCOUNTS = {f"gamma={gamma}": {"gamma": gamma} for gamma in (0.9, 1)}
GENEROUS = {"max_turns": 10}  # enough to try every number


def main() -> None:
    tuning = tune(RECIPE, ALGORITHMS, RATES)
    best = {name: {"learning_rate": max(scores, key=scores.__getitem__)} for name, scores in tuning.items()}
    algorithms = compare(RECIPE, {name: ALGORITHMS[name] | best[name] for name in ALGORITHMS}, SEEDS)
    discounts = compare(RECIPE, DISCOUNTS, SEEDS, env_args=GENEROUS, eval_every=30)
    figures = held_out(algorithms | discounts, "accuracy", "turns", "turns_per_win")
    record(RECIPE, {"tuning": tuning, "held_out": figures})

    figure, axes = panels(3)
    draw(axes[0], curves(algorithms, "success"), title="4 turns allowed", xlabel="step", ylabel="success")
    draw(axes[1], curves(discounts, "success"), title="10 turns allowed", xlabel="step", ylabel="success")
    turns = curves(discounts, "eval/turns_per_win", window=1)
    draw(axes[2], turns, title="10 turns allowed", xlabel="step", ylabel="held-out turns per win")
    save(figure, RECIPE)


if __name__ == "__main__":
    main()
