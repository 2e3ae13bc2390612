"""LoRA steps on a mixture of experts, on delta nets and on the fallback, beside TRL with peft.

python -m bench.families [CASE ...] [--prompts 4] [--rounds N] [--without NAME] [--out FILE]

The standard workload has 4 prompts. On two cores, one such step takes TRL many minutes.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig

from bench.steps import ours, trl
from bench.targets import TRL, Target
from fastrl.bench import family_cases, harness, machine, report, results
from fastrl.bench.case import Case, Settings
from fastrl.bench.workload import Workload

RATIOS = {"lora-granite": 4, "lora-qwen3.5": 4, "lora-fallback": 1, "full-fallback": 1}
TARGETS = [
    target
    for name, ratio in RATIOS.items()
    for target in (Target(name, TRL, ratio), Target(name, TRL, 1, figure="peak_bytes"))
]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def step(name, settings, prompts):
    training, model = name.split("-")
    path = family_cases.folder(settings, model)
    sizes = (2, 4, 16, 4) if settings.smoke else (prompts, 8, 128, 64)
    vocab = AutoConfig.from_pretrained(path).vocab_size
    work = Workload(str(path), "cpu", torch.get_num_threads(), vocab, *sizes)
    rank = {"lora_rank": 16} if training == "lora" else {}
    theirs, notes = partial(trl, work, **rank), []
    if model == "granite":
        theirs = partial(theirs, peft={"target_modules": ATTENTION})
        notes = ["fastrl adapts the experts too. TRL does only where it says so, as that slows it."]
    contenders = [
        ours(work, train_dtype="float32", **rank),
        ours(work, "in bfloat16", 0.1, dtype="bfloat16", train_dtype="bfloat16", **rank),
        theirs(8),
        theirs(4),
        theirs(8, bfloat16=True),
    ]
    if model == "granite":
        alike = theirs(8, peft={"target_modules": ATTENTION, "target_parameters": EXPERTS})
        contenders.append(replace(alike, name="TRL, with experts"))
    return Case(
        f"a {'LoRA ' * bool(rank)}step: {family_cases.MODELS[model][0]}, float32, {work.prompts} prompts of "
        f"{work.prompt_tokens} tokens x {work.samples} samples, {work.new_tokens} new tokens",
        contenders,
        rounds=2,
        patience=60,
        notes=notes,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"By default all of {', '.join(RATIOS)}.")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--without", action="append", default=[], help="Leave out contenders so named.")
    parser.add_argument("--smoke", action="store_true", help="Rehearse at toy sizes.")
    parser.add_argument("--scratch", type=Path, help="Keep the random models in this folder.")
    parser.add_argument("--out", type=Path, help="Add the results to this JSON file.")
    args = parser.parse_args()
    if unknown := {*args.cases} - {*RATIOS}:
        parser.error(f"there is no case {unknown.pop()!r}")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        options = {"smoke": args.smoke, "rounds": args.rounds, "without": tuple(args.without)}
        settings = Settings(scratch=args.scratch or Path(scratch), **options)
        print(report.machine_line(machine.describe(settings)))
        for name in args.cases or RATIOS:
            result = harness.run(case := step(name, settings, args.prompts), settings)
            print(f"\n## {name}\n\n{case.description}\n\n{report.case_table(result)}\n")
            if args.out:
                results.merge(args.out, machine.describe(settings), {name: result})
            verdicts = [(False, fault) for fault in results.faults(result)]
            for target in (target for target in TARGETS if target.case == name):
                met, text = target.judge(result)
                verdicts.append((met, f"{target}: {text}"))
            for met, text in verdicts:
                print("met:   " if met else "missed:", text, flush=True)
                missed |= not met
    sys.exit(missed and not args.smoke)


if __name__ == "__main__":
    main()
