"""Compares the memory plan with the peaks of real steps on a CPU: python -m bench.memory [CASE ...]

Each case runs in a new process. The figures are resident MiB above what the imports take.
"""

import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MIB = 2**20
LORA, REFERENCE, RECOMPUTE = {"lora_rank": 16}, {"kl_coef": 0.01}, {"activation_checkpointing": True}
CASES = {
    "full": {},
    "full, reference": REFERENCE,
    "full, checkpointing": RECOMPUTE,
    "LoRA": LORA,
    "LoRA, reference": LORA | REFERENCE,
    "LoRA, checkpointing": LORA | RECOMPUTE,
}


def measure(case):
    from transformers import LlamaForCausalLM  # noqa: F401  (its code is no part of the plan)

    from fastrl.bench import memory
    from fastrl.rewards.scoring import Scorer
    from fastrl.train import TrainConfig, setup
    from fastrl.train.tasks import Task
    from fastrl.types import Problem

    def peak_of(work):
        memory.reset_peak(os.getpid())
        return work(), memory.peak(os.getpid())

    small = {"group_size": 2, "max_tokens": 2, "chat_template": False}
    config = TrainConfig(device="cpu", **small, **case)
    scorer = Scorer([lambda completions: [i % 2 for i in range(len(completions))]])
    problems = [Problem(str(random.Random(i).randrange(10**125, 10**126))) for i in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        _, empty = peak_of(lambda: None)
        loop = setup.rl_loop(config, Task(problems, [], scorer, None))
        loop.step()  # Adam's moments exist only after a first one
        batch, step = peak_of(loop.step)
        _, saving = peak_of(lambda: loop.learner.save(Path(folder, "model"), merge=True))
    tokens = batch.metrics["trained_tokens"]
    sizes = {"plan": loop.learner.plan.peak, "step": step - empty, "saving": saving - empty}
    return {"tokens": tokens} | {f"{k}_mib": round(v / MIB) for k, v in (sizes | {"imports": empty}).items()}


def main(names):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, result in zip(names, pool.map(measure, [CASES[name] for name in names]), strict=True):
            print(name, result, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*CASES])
