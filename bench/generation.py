"""Generation by the four families that release 0.2.0 ran natively, beside that release.

python -m bench.generation --release FOLDER [--layers N] [--rounds N] [--out FILE]

FOLDER is a built checkout of the release. Each model has random weights and SmolLM2-135M's widths, and runs
the standard workload. Each tree has a process of its own, and they take turns.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.targets import Target
from fastrl.bench import harness, machine, models, results
from fastrl.bench.case import Case, Contender, Settings
from fastrl.bench.model_cases import PLAYERS
from fastrl.bench.workers import Worker
from fastrl.bench.workload import Workload

RELEASE = "release 0.2.0"
FAMILIES = {"llama": {}, "mistral": {"sliding_window": 128}, "qwen2": {}, "qwen3": {"head_dim": 128}}


def case(family, settings, args):
    shape, folder = models.SMOLLM2 | {"num_hidden_layers": args.layers}, settings.scratch / family
    config = AutoConfig.for_model(family, tie_word_embeddings=True, **shape, **FAMILIES[family])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    work = Workload(str(folder), "cpu", torch.get_num_threads(), config.vocab_size, 4, 8, 128, 64)
    start = partial(Worker, f"{PLAYERS}.engine:play", work, dtype="float32")
    return Case(
        f"generation: {family}, random weights, SmolLM2-135M's widths, {args.layers} layers, float32, "
        "4 prompts of 128 tokens x 8 samples, 64 new tokens",
        [Contender("fastrl", "fastrl", start), Contender(RELEASE, "peer", partial(start, tree=args.release))],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--release", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--layers", type=int, default=models.SMOLLM2["num_hidden_layers"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="Add the results to this JSON file.")
    args, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(scratch=Path(scratch), rounds=args.rounds)
        for family in FAMILIES:
            result = harness.run(case(family, settings, args), settings)
            if args.out:
                results.merge(args.out, machine.describe(settings), {family: result})
            met, text = Target(family, (RELEASE,), 1).judge(result)
            print("met:   " if met else "missed:", f"{family}: {text}", *results.faults(result), flush=True)
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
