"""Whole training steps on real jobs, held to their targets, beside TRL and an earlier release.

python -m bench.steps [CASE ...] [--release FOLDER] [--gsm8k FILE] [--rounds N] [--without NAME] [--out FILE]

FOLDER is a built checkout of release 0.2.0, and FILE holds GSM8K as JSON lines. Each contender has a process
of its own, and they take turns. A target whose rival is absent is not met.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.targets import TRL, Target
from fastrl.bench import harness, limits, machine, model_cases, report, results, turn_cases
from fastrl.bench.case import Case, Contender, Settings, skip
from fastrl.bench.workers import Worker
from fastrl.ops.backends import cpu

LOOP, PEER = (f"{model_cases.PLAYERS}.{name}:play" for name in ("loop", "trl"))
RELEASE, NOTHING_KEPT, WIDE = "release 0.2.0", "nothing kept", "in float32"
SLOWEST = "transformers on the history, static"
LORA = {"lora_rank": 16, "kl_coef": 0.04}
LARGE, LARGE_PEAK = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 7 << 30


def ours(work, name="fastrl", tolerance=1e-3, **options):
    return Contender(name, "fastrl", partial(Worker, LOOP, work, **options), tolerance)


def narrow(work, **options):
    tolerance = model_cases.TOLERANCES["bfloat16"]
    return ours(work, "fastrl", tolerance, dtype="bfloat16", train_dtype="bfloat16", **options)


def release(work, args):
    start = partial(Worker, LOOP, work, tree=args.release) if args.release else skip("no --release was given")
    return Contender(RELEASE, "peer", start)


def trl(work, rows, **options):
    name = f"TRL, micro-batch {rows}" + ", bfloat16" * options.get("bfloat16", False)
    start = partial(Worker, PEER, work, module="trl", micro_batch=min(rows, work.sequences), **options)
    return Contender(
        name, "peer", start, model_cases.TOLERANCES["bfloat16"] if "bfloat16" in options else 1e-3
    )


def workload(settings, *sizes):
    return model_cases.setup(settings, *((2, 4, 16, 4) if settings.smoke else sizes))


def faster_trl(work, rows, **options):
    """TRL in bfloat16 if this CPU has instructions for it."""
    faster = {"bfloat16": True} if cpu.active.bfloat16_instructions() else {}
    return trl(work, rows, **faster, **options)


def standard(settings, args):
    work, weights = workload(settings, 4, 8, 128, 64)
    least = 3 * weights.forward_flops(work, shared=True)
    contenders = [ours(work), ours(work, NOTHING_KEPT, kept_gib=0), release(work, args)]
    note = "The limit counts the weights' products: one forward pass, and twice that backward."
    return Case(
        model_cases.describe(settings, work), [*contenders, *limits.gemm(settings, least)], 7, 600, [note]
    )


def bfloat16(settings, args):
    work, _ = workload(settings, 4, 8, 128, 64)
    contenders = [release(work, args), narrow(work), trl(work, 8, bfloat16=True)]
    note = f"Instructions for bfloat16: {cpu.active.bfloat16_instructions() or 'none, so it is widened'}."
    return Case(
        model_cases.describe(settings, work).replace("float32", "bfloat16"), contenders, 5, 100, [note]
    )


def long_prompts(settings, args):
    work, _ = workload(settings, 2, 8, 4096, 64)
    note = "fastrl's turn fails if it trains more than 5% over the tokens of the tree."
    description = model_cases.describe(settings, work).replace("float32", "bfloat16")
    # Suspended contenders keep their memory, and a third does not fit in 24 GiB.
    return Case(description, [narrow(work), faster_trl(work, 1)], 2, 100, [note])


def gsm8k(settings, args):
    work, _ = workload(settings, 4, 8, 0, 256)
    rows = args.gsm8k.read_text("utf-8").splitlines()[: work.prompts] if args.gsm8k else []
    job = {"questions": [json.loads(row)["question"] for row in rows], **LORA}
    contenders = [ours(work, WIDE, **job), narrow(work, **job), faster_trl(work, 8, **job)]
    return Case(
        f"GSM8K in the chat template, {work.prompts} questions x {work.samples} answers of up to "
        f"{work.new_tokens} tokens, LoRA 16 with a KL term, bfloat16",
        contenders if rows else [replace(c, start=skip("no --gsm8k was given")) for c in contenders],
        rounds=3,
        patience=100,
        notes=["Every step has the same questions, and a reward that varies in every group."],
    )


def episodes(settings, args):
    case = turn_cases.episodes(replace(settings, all_modes=True))
    return replace(case, contenders=[c for c in case.contenders if c.name != SLOWEST], patience=100)


def large_lora(settings):
    """Returns the peak memory of a whole `fastrl train`, from loading to saving."""
    folder = settings.scratch / "large"
    folder.mkdir()
    rows = (json.dumps({"prompt": f"Tell a story about {count} cats."}) + "\n" for count in range(2, 6))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "rank.py").write_text("def reward(completions):\n    return list(range(len(completions)))\n")
    flags = (
        "--data rows.jsonl --reward rank.py:reward --out run --steps 2 --eval-size 0 --prompts-per-step 2 "
        "--group-size 8 --max-tokens 32 --lora-rank 16 --kl-coef 0.04 --dtype bfloat16 --train-dtype bfloat16"
    )
    model = "scratch:2x64" if settings.smoke else LARGE
    command = [sys.executable, "-m", "fastrl", "train", "--model", model, "--device", "cpu", *flags.split()]
    with subprocess.Popen(command, cwd=folder) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ChildProcessError("fastrl train failed")
    return usage.ru_maxrss * 1024


CASES = {
    "standard": standard,
    "bfloat16": bfloat16,
    "long-prompts": long_prompts,
    "gsm8k": gsm8k,
    "episodes": episodes,
}
TARGETS = [
    Target("standard", (RELEASE,), 1.5),
    Target("standard", (RELEASE,), 1, subject=NOTHING_KEPT, figure="peak_bytes"),
    Target("bfloat16", (RELEASE,), 2.5, needs="instructions for bfloat16"),
    Target("bfloat16", TRL, 15, needs="instructions for bfloat16"),
    Target("long-prompts", TRL, 15),
    Target("gsm8k", TRL, 8),
    Target("episodes", ("transformers with its cache, static",), 6),
]


def verdicts(name, settings, args):
    if name == "large-lora":
        peak = large_lora(settings)
        yield peak <= LARGE_PEAK, f"a peak of {report.size(LARGE_PEAK)}: {report.size(peak)}"
        return
    case = CASES[name](settings, args)
    result = harness.run(case, settings)
    print(f"{case.description}\n\n{report.case_table(result)}\n")
    if args.out:
        results.merge(args.out, machine.describe(settings), {name: result})
    yield from ((False, fault) for fault in results.faults(result))
    for target in TARGETS:
        if target.case == name and (not target.needs or cpu.active.bfloat16_instructions()):
            met, text = target.judge(result)
            yield met, f"{target}: {text}"


def main():
    names = [*CASES, "large-lora"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"By default all of {', '.join(names)}.")
    parser.add_argument("--release", type=lambda path: Path(path).resolve())
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--without", action="append", default=[], help="Leave out contenders so named.")
    parser.add_argument("--smoke", action="store_true", help="Rehearse at toy sizes.")
    parser.add_argument("--out", type=Path, help="Add the results to this JSON file.")
    args = parser.parse_args()
    if unknown := {*args.cases} - {*names}:
        parser.error(f"there is no case {unknown.pop()!r}")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        options = {"smoke": args.smoke, "rounds": args.rounds, "model": args.model}
        settings = Settings(scratch=Path(scratch), without=tuple(args.without), **options)
        print(report.machine_line(machine.describe(settings)))
        for name in args.cases or names:
            print(f"\n## {name}\n", flush=True)
            for met, text in verdicts(name, settings, args):
                print("met:   " if met else "missed:", text, flush=True)
                missed |= not met
    sys.exit(missed and not args.smoke)


if __name__ == "__main__":
    main()
