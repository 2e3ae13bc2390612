"""Times the usual TRL script, with and without peft, as it is and with one import changed.

python -m bench.trl_script [--trainer GRPO] [--prompts 1] [--tokens 64] [--steps 2] [--rounds 1] [--out FILE]

The script has a KL term and TRL's defaults: 8 completions of a prompt in a micro-batch, bfloat16 autocast and
activation checkpointing. "TRL, tuned" turns off those two and the padding to 128 tokens, which is TRL's
fastest setting on a CPU without bfloat16. Every completion has its full length, so all do the same work.
Each run is a new process, and the runs take turns.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import multiprocessing
import random
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

TARGET = 5
TUNED = {"bf16": False, "activation_checkpointing": False, "pad_to_multiple_of": None}
CONTENDERS = {"fastrl": ("fastrl.integrations.trl", {}), "TRL": ("trl", {}), "TRL, tuned": ("trl", TUNED)}
QUESTION = (
    "A shop has {} boxes of pencils, with {} pencils in each box. On Monday it sells {} pencils, and on "
    "Tuesday twice as many. How many pencils are left? Think step by step."
)


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)


def reward(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def script(contender, with_peft, args, output):
    home, settings = CONTENDERS[contender]
    module = importlib.import_module(home)
    draw, count = random.Random(0), 8 * args.prompts * (args.steps + 1)
    questions = [QUESTION.format(*draw.sample(range(10, 99), 3)) for _ in range(count)]
    columns = {"prompt": [[{"role": "user", "content": question}] for question in questions]}
    if args.trainer == "DPO":
        for name in ("chosen", "rejected"):
            answers = (
                " ".join(draw.choices(QUESTION.split()[4:], k=args.tokens * 3 // 4)) for _ in questions
            )
            columns[name] = [[{"role": "assistant", "content": answer}] for answer in answers]
        more = {}
    else:
        lengths = {"max_completion_length": args.tokens, "generation_kwargs": {"min_new_tokens": args.tokens}}
        settings, more = settings | lengths, {"reward_funcs": reward}
    config = getattr(module, f"{args.trainer}Config")(
        output,
        beta=0.04,
        gradient_accumulation_steps=args.prompts,
        max_steps=args.steps + args.untimed,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    more |= {"train_dataset": Dataset.from_dict(columns), "peft_config": lora if with_peft else None}
    return getattr(module, f"{args.trainer}Trainer")(args.model, args=config, **more)


def measure(contender, with_peft, args):
    warnings.filterwarnings("error", "fastrl: .* is left to TRL")  # the drop-in must not be timed as TRL
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        trainer = script(contender, with_peft, args, output)
        trainer.add_callback(clock := Clock())
        trainer.train()
    return clock.seconds[args.untimed :], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report(training, entries, args):
    threads = torch.get_num_threads()

    from fastrl.bench import machine, results
    from fastrl.bench.case import Settings

    result = results.summarize({name: entry | {"status": "ok"} for name, entry in entries.items()})
    for name, entry in result["contenders"].items():
        line = f"{training:5}{name:11}{entry['seconds']:7.2f} s a step"
        line += (
            f" ({min(entry['samples']):.2f} to {max(entry['samples']):.2f}), {entry['peak_bytes'] >> 20} MiB"
        )
        if name != "fastrl" and "ratio" in entry:
            line += f"; fastrl is {entry['ratio']:.1f}x"
            line += f" (target {TARGET}x)" * (name == "TRL" and args.trainer == "GRPO")
        print(line, flush=True)
    if args.out:
        description = (
            f"a step of {args.trainer}Trainer, {training}: {Path(args.model).name}, {args.prompts} x 8 rows, "
            f"completions of {args.tokens} tokens, beta 0.04"
        )
        result |= {
            "description": description,
            "versions": machine.versions(),
            "date": date.today().isoformat(),
        }
        where = machine.describe(
            Settings(scratch=args.out.parent, device="cuda" if torch.cuda.is_available() else "cpu")
        )
        results.merge(args.out, where | {"threads": threads}, {f"{args.trainer.lower()}-{training}": result})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainer", choices=["GRPO", "RLOO", "DPO"], default="GRPO")
    parser.add_argument("--prompts", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--tokens", type=int, default=64, help="in a completion")
    parser.add_argument("--steps", type=int, default=2, help="that are timed in each run")
    parser.add_argument("--untimed", type=int, default=1, help="steps before those")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("--training", nargs="+", choices=["peft", "full"], default=["peft", "full"])
    parser.add_argument("--out", type=Path, help="a JSON file to merge the results into")
    args = parser.parse_args()
    # TRL is imported once, before the forks. fastrl is not, as it runs on one thread in a forked child.
    getattr(trl, f"{args.trainer}Trainer")

    for training in args.training:
        entries = {
            name: {"role": "fastrl" if name == "fastrl" else "peer", "samples": []} for name in args.only
        }
        for _, name in itertools.product(range(args.rounds), args.only):
            steps, entries[name]["peak_bytes"] = apart(measure, name, training == "peft", args)
            entries[name]["samples"] += steps
        apart(report, training, entries, args)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
