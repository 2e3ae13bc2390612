"""`fastrl bench`"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fastrl.bench import harness, machine, report, results, suite
from fastrl.bench.case import Settings


def run(args: Sequence[str]) -> int:
    options = _parser().parse_args(args)
    names = suite.select(options.cases)
    if options.list:
        print(*(f"{suite.RECIPES[name].group:12}{name}" for name in names), sep="\n")
        return 0
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")

    faults = []
    with tempfile.TemporaryDirectory(prefix="fastrl-bench-") as scratch:
        settings = Settings(
            scratch=Path(scratch),
            device=options.device,
            smoke=options.smoke,
            rounds=options.rounds,
            model=None if options.random_model else options.model,
            trl_micro_batches=tuple(options.trl_micro_batch),
            all_modes=options.all_modes,
            without=tuple(options.without),
        )
        here, versions = machine.describe(settings), machine.versions()
        if options.out:
            results.merge(options.out, here, {})  # a file that will not do is refused before any work
        print(report.machine_line(here))
        print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
        for name in names:
            start = time.perf_counter()
            result = harness.run(suite.build(name, settings), settings)
            result |= {"versions": versions, "wall_seconds": round(time.perf_counter() - start, 1)}
            print(f"\n{name}: {result['description']} (took {result['wall_seconds']} s)\n")
            print(report.case_table(result), flush=True)
            if options.out:
                results.merge(options.out, here, {name: result})
            faults += [f"{name}: {fault}" for fault in results.faults(result)]
    for fault in faults:
        print(f"fastrl: error: {fault}", file=sys.stderr)
    return 1 if faults else 0


def _parser() -> argparse.ArgumentParser:
    about = "Time fastrl against its peers, torch.compile and the machine's limits."
    parser = argparse.ArgumentParser("fastrl bench", description=about)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names, groups or wildcards; all by default")
    add("--list", action="store_true", help="show the groups and cases, and run nothing")
    add("--out", type=Path, metavar="FILE", help="a JSON file that each case is merged into as it ends")
    add("--rounds", type=_count, metavar="N", help="turns for every contender, however slow")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--model", default=Settings.model, metavar="NAME", help="a Llama-type model's name or folder")
    add("--random-model", action="store_true", help="random weights in SmolLM2-135M's shape; no download")
    add("--smoke", action="store_true", help="tiny shapes and a tiny model, to check that the suite runs")
    add("--all-modes", action="store_true", help="also try the other modes of llama.cpp and vLLM")
    add("--without", action="append", default=[], metavar="NAME", help="skip contenders that start with NAME")
    add(
        "--trl-micro-batch",
        action="append",
        type=int,
        choices=(1, 2, 4, 8, 16, 32),
        default=[],
        help="a size for TRL to try; repeat for more. By default 8 and 4; 4 with 512-token prompts",
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
