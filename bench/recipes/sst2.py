"""Sentiment on SST-2, in float32 and in bfloat16: python -m bench.recipes.sst2 FILE

FILE holds JSON lines with a `sentence` and a `label` of 0 or 1. Half of them are held out. Every model is
judged in float32 by which of the two words it finds likelier, so that learning a format gains nothing.
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from bench.recipes.runs import SEEDS, folder, gain, metrics, over_seeds, record
from fastrl import Engine, SamplingParams
from fastrl.train import TrainConfig, train

RECIPE, MODEL = "sst2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (" negative", " positive")
SHOTS, TRAINED_SHOTS, CALIBRATION = (0, 4, 16), 4, 200
SETTINGS = {"steps": 30, "prompts_per_step": 16, "group_size": 32, "max_tokens": 1, "learning_rate": 5e-6}

Row = dict[str, Any]


def prompt(shots: Sequence[Row], row: Row) -> str:
    shown = "".join(f"Review: {shot['sentence']}\nSentiment:{WORDS[shot['label']]}\n\n" for shot in shots)
    return f"Each film review is positive or negative.\n\n{shown}Review: {row['sentence']}\nSentiment:"


def margins(engine: Engine, shots: Sequence[Row], rows: Sequence[Row]) -> list[float]:
    """By how many nats the second word is likelier than the first."""
    prompts = [prompt(shots, row) for row in rows for _ in WORDS]
    logp = [sum(c.logprobs) for c in engine.score(prompts, WORDS * len(rows), SamplingParams())]
    return [second - first for first, second in zip(logp[::2], logp[1::2], strict=True)]


def grades(values: Sequence[float], rows: Sequence[Row], threshold: float = 0.0) -> list[bool]:
    return [(value > threshold) == row["label"] for value, row in zip(values, rows, strict=True)]


def untrained(shots: Sequence[Row], known: Sequence[Row], held_out: Sequence[Row]) -> dict[str, list[bool]]:
    """Each prompt as it is, and with the threshold that does best on some training sentences."""
    engine, results = Engine.from_pretrained(MODEL, "float32"), {}
    for count in SHOTS:
        seen, new = margins(engine, shots[:count], known), margins(engine, shots[:count], held_out)
        best = max(seen, key=lambda threshold: sum(grades(seen, known, threshold)))
        results[f"{count}-shot"] = grades(new, held_out)
        results[f"{count}-shot, calibrated"] = grades(new, held_out, best)
    return results


def trained(dtype: str, seed: int, shots: Sequence[Row], rows: Sequence[Row], held_out: Sequence[Row]) -> Row:
    """A run that has been judged already is not run again."""
    out = folder(RECIPE, dtype, seed)
    if not (judged := out / "judged.json").exists():
        data = [{"prompt": prompt(shots, row), "word": WORDS[row["label"]]} for row in rows]
        options = {"dtype": dtype, "train_dtype": dtype, "seed": seed, "out": str(out), **SETTINGS}
        config = TrainConfig(model=MODEL, data=data, chat_template=False, eval_size=0, **options)
        train(config, rewards=[right], resume=True, quiet=True)
        values = margins(Engine.from_pretrained(out / "model", "float32"), shots, held_out)
        judged.write_text(json.dumps(grades(values, held_out)))
    steps = metrics(out)
    return {
        "grades": json.loads(judged.read_text()),
        "last_reward": fmean(step["reward"] for step in steps[-10:]),
        "largest_sampler_gap": max(step["sampler_gap"] or 0 for step in steps),
        "step_seconds": median(step["step_seconds"] for step in steps),
    }


def right(completions: list[str], word: list[str]) -> list[float]:
    return [float(text.strip() == wanted.strip()) for text, wanted in zip(completions, word, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().file.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    held_out, known = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    by_label = ([row for row in known if row["label"] == label][: max(SHOTS) // 2] for label in (0, 1))
    shots = [row for pair in zip(*by_label, strict=True) for row in pair]
    known = [row for row in known if row not in shots]

    runs = {
        dtype: [trained(dtype, seed, shots[:TRAINED_SHOTS], known, held_out) for seed in SEEDS]
        for dtype in ("bfloat16", "float32")
    }
    means = {dtype: over_seeds([run["grades"] for run in runs[dtype]]) for dtype in runs}
    baselines = untrained(shots, known[:CALIBRATION], held_out)
    strongest = max(baselines, key=lambda name: sum(baselines[name]))
    results = {
        "model": MODEL,
        "settings": SETTINGS,
        "held_out": len(held_out),
        "untrained": {name: fmean(values) for name, values in baselines.items()},
        "trained": {
            dtype: [{"accuracy": fmean(run.pop("grades")), **run} for run in runs[dtype]] for dtype in runs
        },
        "gain_over_strongest": {dtype: gain(means[dtype], baselines[strongest]) for dtype in runs},
        "bfloat16_over_float32": gain(means["bfloat16"], means["float32"]),
    }
    record(RECIPE, results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
