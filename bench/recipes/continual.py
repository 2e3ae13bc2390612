"""Forgetting, transfer and sparsity under RL, beside supervised stages that stop at the same scores."""

import itertools
from statistics import fmean
from typing import Any

from bench.recipes import runs
from fastrl.methods.continual.transfer import FIGURES
from fastrl.methods.continual.updates import TOLERANCES
from fastrl.train import analyse_updates, load_config

RECIPE = "continual"
SUPERVISED = {"sft": {}, "sft-slow": {"learning_rate": 3e-5, "target_every": 15}}
MOST_STEPS = 450
OTHER_SEED = 1000  # added to a seed, for the same start with other problems and samples


def measure(seed: int) -> dict[str, Any]:
    rl, _ = runs.run(RECIPE, "rl", seed)
    start = str(runs.folder(RECIPE, "rl", seed) / "start")
    targets = [stage["validation"] for stage in rl["stages"]]
    tasks = [task | {"target_score": x} for task, x in zip(load_config(RECIPE).tasks, targets, strict=True)]
    variants: dict[str, dict[str, Any]] = {"rl": {}}
    for name, own in SUPERVISED.items():
        variants[name] = {"supervised": True, "tasks": tasks, "steps": MOST_STEPS, **own}

    results = {}
    for name, settings in variants.items():
        settings |= {"model": start, "sft_steps": 0}
        summary = rl if name == "rl" else runs.run(RECIPE, name, seed, **settings)[0]
        results[name] = {key: summary[key] for key in ("scores", "stages", *FIGURES)}
        updates = stage_updates(start, name, seed, "")
        if name != "sft-slow":
            twin, _ = runs.run(RECIPE, name, seed + OTHER_SEED, **settings)
            results[name]["twin_forgetting"] = twin["forgetting"]
            updates |= stage_updates(start, name, seed + OTHER_SEED, "'")
        results[name] |= analysed(updates)
        results[name]["without_embeddings"] = analysed(updates, "embed_tokens")
    return results


def stage_updates(start: str, variant: str, seed: int, mark: str) -> dict[str, tuple[str, str]]:
    models = [start, *(str(runs.folder(RECIPE, variant, seed) / "stages" / stage) for stage in "123")]
    return {f"{stage}{mark}": pair for stage, pair in zip("123", itertools.pairwise(models), strict=True)}


def analysed(updates: dict[str, tuple[str, str]], *exclude: str) -> dict[str, Any]:
    """Means over the three stages. Overlaps are all between a stage of the run and one of its twin."""
    analysis = analyse_updates(updates, exclude=exclude)
    own = [analysis["updates"][stage] for stage in "123"]
    result: dict[str, Any] = {"norm": fmean(update["norm"] for update in own)}
    for key in ("sparsity", "bfloat16"):
        result[key] = [fmean(column) for column in zip(*(update[key] for update in own), strict=True)]
    for share in ("1%", "10%"):
        result[share] = fmean(update["concentration"][share] for update in own)
    result["layers"] = {
        layer: fmean(update["layers"][layer]["sparsity"][TOLERANCES.index(1e-4)] for update in own)
        for layer in own[0]["layers"]
    }
    across = {
        (a, b[0]): pair["top"]
        for pair in analysis["overlaps"]
        for a, b in [pair["between"]]
        if len(a) < len(b)
    }
    for name, same in (("same_task", True), ("other_task", False)) if across else ():
        result[name] = fmean(overlap["jaccard"] for (a, b), overlap in across.items() if (a == b) == same)
    return result


def plot(results: list[dict[str, Any]]) -> None:
    figure, panels = runs.panels(4)
    names = [stage["name"] for stage in results[0]["rl"]["stages"]]
    labels = {"rl": "RL", "sft": "supervised", "sft-slow": "supervised, slower"}
    for task, (name, axes) in enumerate(zip(names, panels, strict=False)):
        curves = {
            label: [(range(4), [row[task] for row in seed[variant]["scores"]]) for seed in results]
            for variant, label in labels.items()
        }
        runs.draw(axes, curves, title=name, xlabel="after stage", ylabel="held-out score")
        axes.set_xticks(range(4), ["start", *names])
        axes.get_legend().remove()
    curves = {
        label: [(TOLERANCES[1:], seed[variant]["sparsity"][1:]) for seed in results]
        for variant, label in labels.items()
    }
    runs.draw(panels[3], curves, title="sparsity", xlabel="tolerance", ylabel="share unchanged", xscale="log")
    runs.save(figure, RECIPE)


if __name__ == "__main__":
    measured = [measure(seed) for seed in runs.SEEDS]
    runs.record(RECIPE, {"tolerances": TOLERANCES, "seeds": measured})
    plot(measured)
