"""The RLHF chain: the judge's held-out score against the KL to the SFT model."""

import json
from typing import Any

from bench.recipes import runs

RECIPE = "rlhf"
SAMPLES = 6  # the first of a step's episodes


def measure(seed: int) -> dict[str, Any]:
    summary, metrics = runs.run(RECIPE, "ppo", seed)
    evaluated = [step for step in metrics if "eval" in step]
    lines = (runs.folder(RECIPE, "ppo", seed) / "episodes.jsonl").read_text().splitlines()
    episodes = [json.loads(line) for line in lines]
    return {
        "steps": [0, *(step["step"] for step in evaluated)],
        **{
            name: [summary["before"][name], *(step[f"eval/{name}"] for step in evaluated)]
            for name in ("score", "kl", "reward", "length")
        },
        **{name: [step[name] for step in metrics] for name in ("episode_kl", "kl_coef")},
        "sft_loss": [summary["sft"][when]["loss"] for when in ("before", "after")],
        "reward_model_accuracy": summary["reward_model"]["after"]["accuracy"],
        "reward_model_data": summary["reward_model"]["data"],
        "samples": {
            step: [e["prompt"] + e["completion"] for e in episodes if e["step"] == step][:SAMPLES]
            for step in (1, summary["steps"])
        },
    }


def plot(results: list[dict[str, Any]]) -> None:
    figure, (by_kl, by_step, control) = runs.panels(3)
    seeds = {f"seed {seed}": result for seed, result in zip(runs.SEEDS, results, strict=True)}
    score = "judge's probability of positive"
    curves = {name: [(result["kl"], result["score"])] for name, result in seeds.items()}
    runs.draw(by_kl, curves, xlabel="KL to the SFT model (nats an answer)", ylabel=score, title="held out")
    for line in by_kl.lines:
        line.set_marker(".")
    for axes, key, label in ((by_step, "episode_kl", "KL (nats an answer)"), (control, "kl_coef", "kl_coef")):
        curves = {name: [(range(1, len(result[key]) + 1), result[key])] for name, result in seeds.items()}
        runs.draw(axes, curves, xlabel="step", ylabel=label, title="in training")
    runs.save(figure, RECIPE)


if __name__ == "__main__":
    measured = [measure(seed) for seed in runs.SEEDS]
    runs.record(RECIPE, {"seeds": measured})
    plot(measured)
