"""GRPO beside Dr. GRPO, with the lengths of wrong and of right answers."""

from bench.recipes.runs import SEEDS, draw, folder, panels, record, save
from bench.recipes.variants import compare, curves, held_out
from fastrl.train import EvalConfig, evaluate

RECIPE = "length-bias"
ALGORITHMS = {name: {"algorithm": name} for name in ("grpo", "dr_grpo")}
# The control: the warm-up's remarks say nothing of whether the answer was right.
CONTROLS = {f"{name}-control": overrides for name, overrides in ALGORITHMS.items()}


def main() -> None:
    runs = compare(RECIPE, ALGORITHMS, SEEDS)
    controls = compare(RECIPE, CONTROLS, SEEDS[:1], env_args={"candour": 0})
    probes = evaluate(EvalConfig(run=str(folder(RECIPE, "grpo", 0)), probes=True, samples=4, limit=100))
    figures = held_out(runs | controls, "accuracy", "length_correct", "length_wrong")
    record(RECIPE, {"held_out": figures, "probes": probes})

    figure, axes = panels(4)
    draw(axes[0], curves(runs, "success"), title="accuracy", xlabel="step")
    lengths = {
        "wrong answers": curves(runs, "length_wrong"),
        "right answers": curves(runs, "length_correct"),
        "wrong answers, in the control": curves(controls, "length_wrong"),
    }
    for panel, (title, lines) in zip(axes[1:], lengths.items(), strict=True):
        draw(panel, lines, title=title, xlabel="step", ylabel="tokens")
        panel.set_ylim(0, axes[1].get_ylim()[1])
    save(figure, RECIPE)


if __name__ == "__main__":
    main()
