"""The default recipe on three seeds and in int8, against its targets: python -m bench.recipes.addition"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from fastrl import Engine, SamplingParams
from fastrl.bench.report import table
from fastrl.demos.addition import addition_problems
from fastrl.rewards import math_reward
from fastrl.train import load_config

RUNS = [(0, "auto"), (1, "auto"), (2, "auto"), (0, "int8")]
LEAST_GAIN, MOST_SECONDS, MOST_GIB = 0.2, 600, 6


def run(seed: int, dtype: str, out: Path) -> tuple[list[str], bool]:
    command = [sys.executable, "-m", "fastrl", "train", f"--seed={seed}", f"--dtype={dtype}", f"--out={out}"]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    seconds, gib = time.perf_counter() - start, usage.ru_maxrss / 2**20
    if status:
        sys.exit(f"{' '.join(command)} failed")
    summary = json.loads((out / "summary.json").read_text())
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    kl = fmean(step["sampler_kl"] for step in steps if step["sampler_kl"] is not None)
    before, after = summary["eval_before"], summary["eval_after"]
    row = [
        str(seed),
        dtype,
        f"{before:.1%}",
        f"{after:.1%}",
        f"{kl:.0e}",
        f"{seconds:.0f} s",
        f"{gib:.1f} GiB",
    ]
    return row, after - before >= LEAST_GAIN and seconds <= MOST_SECONDS and gib <= MOST_GIB


def accuracy_given_the_form() -> float:
    """Of the untrained model, when its reply is begun for it as "a + b =": the skill that it starts with."""
    config = load_config()
    engine, problems = Engine.from_pretrained(config.model), addition_problems(config.eval_size)[1]
    tokenizer = engine.tokenizer
    assert tokenizer is not None
    prompts = [
        engine.encode([{"role": "user", "content": problem.prompt}]) + tokenizer.encode(f"{problem.source} =")
        for problem in problems
    ]
    groups = engine.generate(prompts, SamplingParams(max_tokens=3, temperature=0))
    return fmean(math_reward([one.text for (one,) in groups], [p.columns["answer"] for p in problems]))


def main() -> int:
    results = []
    for seed, dtype in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(seed, dtype, Path(folder)))
    header = ("seed", "rollouts", "before", "after", "sampler KL", "time", "peak memory")
    print(table(header, [row for row, _ in results]))
    print(f"untrained, with the form given: {accuracy_given_the_form():.1%}")
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
