"""Word problems from SVAMP (Patel et al., 2021): python -m bench.recipes.svamp FILE

FILE holds JSON lines with a `Body`, a `Question`, an `Equation`, an `Answer` and a `Type`. The model writes
one expression, and only its value is rewarded: equations serve for the prompt's examples alone.
SVAMP has many variations of each story, so whole stories are held out.
"""

import argparse
import itertools
import json
import math
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.recipes import runs
from fastrl import Engine, SamplingParams
from fastrl.envs.tools import ToolError, calculator
from fastrl.train import TrainConfig, train

RECIPE, MODEL = "svamp", "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT, SHOTS, TRAINED_SHOTS = 250, (4, 16), 4
SETTINGS = {"steps": 25, "prompts_per_step": 16, "group_size": 16, "lora_rank": 16, "learning_rate": 3e-4}
LINE = {"max_tokens": 14, "stop": ("\n",)}
ALIKE = 0.4  # of their words, which two problems of one story have in common

Row = dict[str, Any]


def text(row: Row) -> str:
    return f"{row['Body'].rstrip('.')}. {row['Question']}"


def stories(rows: Sequence[Row]) -> list[list[Row]]:
    groups: list[list[tuple[set[str], Row]]] = []
    for row in rows:
        words = set(re.findall("[a-z]{4,}", text(row).lower())) - {"many", "more", "than", "there"}
        alike = [g for g in groups if any(len(words & x) >= ALIKE * len(words | x) for x, _ in g)]
        groups = [*(g for g in groups if g not in alike), [*itertools.chain(*alike), (words, row)]]
    return [[row for _, row in group] for group in groups]


def equation(row: Row) -> str:
    return re.sub(r"\.0\b|\s", "", row["Equation"].removeprefix("(").removesuffix(")"))


def prompt(shots: Sequence[Row], row: Row) -> str:
    shown = "".join(f"Problem: {text(shot)}\nExpression: {equation(shot)}\n\n" for shot in shots)
    return f"Write the expression that solves each problem.\n\n{shown}Problem: {text(row)}\nExpression:"


def solves(completions: list[str], answer: list[Any]) -> list[float]:
    def value(line: str) -> float:
        try:
            return float(calculator(line.partition("=")[0]).split()[0])
        except ToolError:
            return math.nan

    return [float(abs(value(x) - float(y)) < 1e-6) for x, y in zip(completions, answer, strict=True)]


def numbers(row: Row) -> list[str]:
    return re.findall(r"\d+", text(row))


def graded(expressions: Sequence[str], rows: Sequence[Row]) -> list[float]:
    return solves([*expressions], [row["Answer"] for row in rows])


def written(engine: Engine, shots: Sequence[Row], rows: Sequence[Row]) -> list[float]:
    groups = engine.generate([prompt(shots, row) for row in rows], SamplingParams(temperature=0, **LINE))
    return graded([reply.text for (reply,) in groups], rows)


def forced(engine: Engine, shots: Sequence[Row], rows: Sequence[Row]) -> list[float]:
    """The likeliest operation on two of the problem's numbers that gives a positive whole number."""

    def best(row: Row) -> str:
        options = [
            f" {a}{sign}{b}\n"
            for a, b in itertools.permutations(map(int, numbers(row)), 2)
            for sign, fits in (("+", True), ("*", True), ("-", a > b), ("/", b and not a % b))
            if fits
        ]
        scored = engine.score([prompt(shots, row)] * len(options), options)
        return max(scored, key=lambda option: sum(option.logprobs)).text if options else ""

    return graded([*map(best, rows)], rows)


def reasoned(engine: Engine, rows: Sequence[Row]) -> list[float]:
    """In the chat template and in its own words, where the last number counts."""
    chats = [[{"role": "user", "content": text(row)}] for row in rows]
    groups = engine.generate(chats, SamplingParams(temperature=0, max_tokens=160))
    found = (re.findall(r"\d+(?:\.\d+)?", reply.text.replace(",", "")) for (reply,) in groups)
    return graded([each[-1] if each else "" for each in found], rows)


def trained(seed: int, shots: Sequence[Row], rows: Sequence[Row], held_out: Sequence[Row]) -> list[float]:
    out = runs.folder(RECIPE, "trained", seed)
    data = [{"prompt": prompt(shots, row), "answer": row["Answer"]} for row in rows]
    options = {"chat_template": False, "eval_size": 0, "seed": seed, "out": str(out), **SETTINGS, **LINE}
    train(TrainConfig(model=MODEL, data=data, **options), rewards=[solves], resume=True, quiet=True)
    return written(Engine.from_pretrained(out / "model", "bfloat16"), shots, held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    groups = stories([json.loads(line) for line in parser.parse_args().file.read_text("utf-8").splitlines()])
    random.Random(0).shuffle(groups)
    cut = next(i for i, size in enumerate(itertools.accumulate(map(len, groups)), 1) if size >= HELD_OUT)
    held_out, known = ([*itertools.chain(*part)] for part in (groups[:cut], groups[cut:]))
    random.Random(0).shuffle(known)
    by_type = [
        [row for row in known if row["Type"] == kind]
        for kind in ("Subtraction", "Addition", "Common-Division", "Multiplication")
    ]
    shots = [*itertools.chain(*zip(*by_type, strict=False))][: max(SHOTS)]
    known = [row for row in known if row not in shots]

    after = [trained(seed, shots[:TRAINED_SHOTS], known, held_out) for seed in runs.SEEDS]
    engine = Engine.from_pretrained(MODEL, "bfloat16")
    untrained = {f"{count}-shot": written(engine, shots[:count], held_out) for count in SHOTS}
    untrained[f"{max(SHOTS)}-shot, forced choice"] = forced(engine, shots, held_out)
    untrained["in its own words"] = reasoned(engine, held_out)
    last_two = (sorted(numbers(row)[-2:], key=int, reverse=True) for row in held_out)
    untrained["no model: always subtract"] = graded([*map("-".join, last_two)], held_out)
    results = {"model": MODEL, "settings": SETTINGS, "stories": [cut, len(groups) - cut]}
    results |= runs.verdict(untrained, after)
    runs.record(RECIPE, results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
