"""SEA with a pretrained policy and a pretrained judge: python -m bench.recipes.sea_reviews

SmolLM2 ends film reviews, and a sentiment classifier compares them, so the preferences are model-labelled.
Passive online DPO gets as many queries. All runs start from the plain prompt.
"""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from bench.recipes import runs
from bench.recipes.sea import queries_to
from fastrl import Engine, SamplingParams
from fastrl.demos.reviews import PRAISE, review_prompts
from fastrl.rewards import RewardModel
from fastrl.train import TrainConfig, train

RECIPE, MODEL = "sea-reviews", "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HELD_OUT, TOKENS, TARGETS = 128, 10, (0.7, 0.8)
SETTINGS = {"prompts_per_step": 8, "max_tokens": TOKENS, "lora_rank": 16, "learning_rate": 1e-3}
# Both ask about 256 queries: SEA gives three prompts in ten to its own reward model.
MODES: dict[str, dict[str, Any]] = {
    "passive": {"steps": 32, "eval_every": 8},
    "best_arm": {"steps": 44, "eval_every": 11, "group_size": 8},
}
_PRAISED = zip(PRAISE["a_gem"].split("|")[:4], PRAISE["verdict"].split("|"), strict=False)
PROMPTS = {
    "plain": "",
    "instruction": "A glowing five-star review, full of praise:\n\n",
    "4-shot": "Glowing five-star reviews:\n\n" + "".join(f"The film is {a}. {b}\n" for a, b in _PRAISED),
}


def scores(
    engine: Engine, judge: RewardModel, lead: str, openings: Sequence[str]
) -> tuple[list[float], list[str]]:
    """The judge's probability that each review is positive, and the endings. It does not see `lead`."""
    groups = engine.generate(
        [lead + opening for opening in openings], SamplingParams(max_tokens=TOKENS, seed=0)
    )
    endings = [reply.text for (reply,) in groups]
    return judge(openings, endings), endings


def run(mode: str, seed: int, known: Sequence[str], held_out: Sequence[str]) -> dict[str, Any]:
    out = runs.folder(RECIPE, mode, seed)
    config = TrainConfig(
        model=MODEL,
        judge=f"classifier:{JUDGE}",
        algorithm="sea",
        sea_mode=mode,
        data=[{"prompt": opening} for opening in known],
        eval_data=[{"prompt": opening} for opening in held_out],
        eval_temperature=1.0,
        chat_template=False,
        seed=seed,
        out=str(out),
        **SETTINGS | MODES[mode],
    )
    train(config, resume=True, quiet=True)
    steps = runs.metrics(out)
    points = [(0, 0.5), *((step["queries"], step["eval"]) for step in steps if "eval" in step)]
    queries, rates = map(list, zip(*points, strict=True))
    unseen = [x for step in steps[5:] if (x := step.get("ensemble_accuracy")) is not None]
    return {
        "queries": queries,
        "win_rates": rates,
        "queries_to": {target: queries_to(target, queries, rates) for target in TARGETS},
        "ensemble_accuracy": fmean(unseen) if unseen else None,
        "training_seconds": sum(step["step_seconds"] for step in steps),
    }


def main() -> None:
    openings = [str(problem.prompt) for problem in review_prompts()]
    held_out = openings[:: len(openings) // HELD_OUT][:HELD_OUT]
    known, judge = [x for x in openings if x not in held_out], RewardModel(JUDGE, probability=True)
    engine = Engine.from_pretrained(MODEL, "float32")
    untrained = {name: scores(engine, judge, lead, held_out)[0] for name, lead in PROMPTS.items()}
    results: dict[str, Any] = {"model": MODEL, "judge": JUDGE, "settings": SETTINGS}
    for mode in MODES:
        details, trained = [], []
        for seed in runs.SEEDS:
            details.append(run(mode, seed, known, held_out))
            engine = Engine.from_pretrained(runs.folder(RECIPE, mode, seed) / "model", "float32")
            grades, endings = scores(engine, judge, "", held_out)
            trained.append(grades)
            details[-1] |= {"different": len({*endings}), "samples": endings[:4]}
        results[mode] = runs.verdict(untrained, trained) | {"seeds": details}
    runs.record(RECIPE, results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
