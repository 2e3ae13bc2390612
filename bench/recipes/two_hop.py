"""A model learns to search: python -m bench.recipes.two_hop"""

import json
from functools import partial
from statistics import fmean
from typing import Any

from bench.recipes import runs
from fastrl import Engine, SamplingParams
from fastrl.demos.two_hop import TwoHop, two_hop
from fastrl.rollout import collect
from fastrl.train import load_config

RECIPE = "two-hop"
CONFIG = load_config(RECIPE)
SEEDS = range(200)
GREEDY = SamplingParams(max_tokens=CONFIG.max_tokens, temperature=0)


class Retrieved(TwoHop):
    """The usual way with no agent: what one search, with the best query, finds is put before it."""

    def reset(self, seed: int | None = None) -> Any:
        messages, info = super().reset(seed)
        name = self.job.firm if self.job.firm in self.question.text else self.job.person
        found = [fact for fact in self.job.facts if name in fact and fact not in self.question.text]
        return [*messages[:-1], {"role": "user", "content": " ".join([*found, self.question.text])}], info


class Told(TwoHop):
    """No search is left to do, since the question states both facts. This shows how well a model reads."""

    def reset(self, seed: int | None = None) -> Any:
        messages, info = super().reset(seed)
        text = " ".join([*self.job.facts, self.question.text.rpartition(". ")[2]])
        return [*messages[:-1], {"role": "user", "content": text}], info


def grades(engine: Engine, env: Any) -> list[float]:
    return [float(episode.info["success"]) for episode in collect(engine, env, SEEDS, GREEDY)]


def needed(seed: int) -> int:
    (env := TwoHop(0, False)).reset(seed)
    return len(env.question.searches)


def by_need(episodes: list[Any]) -> dict[int, dict[str, float]]:
    """By how many searches a question needs."""
    groups = {n: [e for seed, e in zip(SEEDS, episodes, strict=True) if needed(seed) == n] for n in range(3)}
    return {
        need: {
            "questions": len(group),
            "right": fmean(episode.info["success"] for episode in group),
            "calls": fmean(len(episode.turns) - 1 for episode in group),
        }
        for need, group in groups.items()
    }


def main() -> None:
    trained, details = [], []
    for seed in runs.SEEDS:
        summary, metrics = runs.run(RECIPE, "trained", seed, eval_size=0)
        engine = Engine.from_pretrained(f"{summary['out']}/model", "bfloat16")
        episodes = collect(engine, two_hop, SEEDS, GREEDY)
        trained.append([float(episode.info["success"]) for episode in episodes])
        details.append(
            {
                "by_need": by_need(episodes),
                "without_the_tool": fmean(grades(engine, partial(two_hop, search=False))),
                "training_seconds": sum(step["step_seconds"] for step in metrics),
            }
        )
    engine = Engine.from_pretrained(CONFIG.model, "bfloat16")
    untrained = {f"{n}-shot": grades(engine, partial(two_hop, n)) for n in (0, 3, 6)}
    untrained["3-shot, no tool"] = grades(engine, partial(two_hop, search=False))
    untrained |= {f"{n}-shot, retrieved": grades(engine, partial(Retrieved, n, False)) for n in (3, 6)}
    results = runs.verdict(untrained, trained) | {"seeds": details}
    results["untrained_with_both_facts"] = fmean(grades(engine, partial(Told, 3, False)))
    runs.record(RECIPE, results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
