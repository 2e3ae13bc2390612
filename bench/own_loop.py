"""Compares the step of examples/own_loop.py with that of `fastrl train`, in time and in peak memory.

python -m bench.own_loop [--release FOLDER] [--rounds 3] [--steps 6] [--model NAME] [--out FILE]

FOLDER is a built checkout of another release, whose `fastrl train` then runs too. Each run is a new process,
and the runs take turns. All get sums to add, and a reward that varies in every group, so none drops one.
"""

import argparse
import itertools
import json
import os
import random
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
UNTIMED = 2  # steps, in which the engine and the optimiser's state are made
TARGET = 1.05
METHOD = (
    "8 sums x 8 samples of 12 tokens with default settings, and a reward that varies in every group. Each "
    f"round is a new process, of whose steps after the first {UNTIMED} the median counts. They take turns."
)


def own_loop(model, steps):
    turns = itertools.count()
    train = runpy.run_path(str(ROOT / "examples/own_loop.py"))["train"]
    start = time.perf_counter()
    for metrics in train(model, steps, lambda *_: next(turns) % 2 * 1.0):
        yield time.perf_counter() - start, metrics["trained_tokens"]
        start = time.perf_counter()


def built_in(model, steps):
    from fastrl.train import TrainConfig, train

    def alternating(completions, **_):
        return [i % 2 for i in range(len(completions))]

    draws = random.Random(0)
    rows = ({"prompt": f"What is {draws.randint(0, 30)} + {draws.randint(0, 30)}?"} for _ in range(8 * steps))
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"steps": steps, "max_tokens": 12, "learning_rate": 1e-5, "eval_size": 0}
    train(
        TrainConfig(model=model, data="sums.jsonl", out="run", **settings), rewards=[alternating], quiet=True
    )
    for line in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()):
        yield line["step_seconds"], line["trained_tokens"]


def measure(kind, model, steps):
    seconds, tokens = zip(
        *list({"own": own_loop, "train": built_in}[kind](model, steps))[UNTIMED:], strict=True
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": median(seconds), "tokens": median(tokens), "peak_mib": peak}))


def run(kind, tree, args):
    command = [
        sys.executable,
        "-P",
        __file__,
        "--measure",
        kind,
        "--model",
        args.model,
        f"--steps={args.steps}",
    ]
    path = os.pathsep.join(filter(None, [str(tree.resolve()), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, help="A JSON file for the figures.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps <= UNTIMED:
        parser.error(f"--steps must be above {UNTIMED}")
    if args.measure:
        return measure(args.measure, args.model, args.steps)
    args.model = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model
    contenders = {"own_loop.py": ("own", ROOT), "fastrl train": ("train", ROOT)}
    contenders |= {"the release": ("train", args.release)} if args.release else {}
    rounds = [{name: run(*how, args) for name, how in contenders.items()} for _ in range(args.rounds)]
    print(f"{'':14}{'seconds a step (range)':>26}{'trained tokens':>16}{'peak MiB':>10}")
    for name in contenders:
        seconds, tokens, peak = (
            [one[name][key] for one in rounds] for key in ("seconds", "tokens", "peak_mib")
        )
        spread = f"{median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
        print(f"{name:14}{spread:>26}{median(tokens):16.0f}{median(peak):10.0f}")
    own, built = (median(one[name]["seconds"] for one in rounds) for name in ("own_loop.py", "fastrl train"))
    print(f"own_loop.py takes {own / built:.3f} times as long; the target is at most {TARGET}")
    if args.out:
        from fastrl.bench import machine
        from fastrl.bench.case import Settings

        cases = {name: [one[name] for one in rounds] for name in contenders}
        content = {"machine": machine.describe(Settings(scratch=ROOT)), "method": METHOD, "model": args.model}
        args.out.write_text(json.dumps(content | {"cases": cases, "ratio": own / built}, indent=1) + "\n")
    return int(own / built > TARGET)


if __name__ == "__main__":
    sys.exit(main())
