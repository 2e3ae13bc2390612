"""Memory: a formula, checked against the peaks of real steps on a CPU, and then applied to large models.

python -m bench.memory [CASE ...]  measures each case in a new process, into bench/results/memory.json
python -m bench.memory --paper     prints the figures for 7B and 32B
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

MIB, GIB = 2**20, 2**30
RANK = 16
LORA, REFERENCE, RECOMPUTE = {"lora_rank": RANK}, {"kl_coef": 0.01}, {"activation_checkpointing": True}
CASES = {
    "full": {},
    "full, reference": REFERENCE,
    "full, checkpointing": RECOMPUTE,
    "LoRA": LORA,
    "LoRA, reference": LORA | REFERENCE,
    "LoRA, checkpointing": LORA | RECOMPUTE,
}


class Shape(NamedTuple):
    layers: int
    hidden: int  # the queries are as wide
    keys: int
    mlp: int
    vocab: int
    tied: bool = False

    @property
    def layer(self):
        return self.hidden * (2 * self.hidden + 2 * self.keys + 3 * self.mlp)

    @property
    def ends(self):
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self):
        return self.layers * self.layer + self.ends

    def trained(self, case):
        adapter = self.layers * RANK * (9 * self.hidden + 2 * self.keys + 3 * self.mlp)
        return adapter if "lora_rank" in case else self.parameters


SMOL = Shape(30, 576, 192, 1536, 49152, tied=True)  # SmolLM2-135M
SEVEN = Shape(28, 3584, 512, 18944, 152064)  # Qwen2.5-7B
THIRTY_TWO = Shape(64, 5120, 1024, 27648, 152064)  # Qwen2.5-32B


def state(shape, case):
    """Bytes of float32 weights, reference, gradients and Adam's moments."""
    copies = 2 if "kl_coef" in case and "lora_rank" not in case else 1
    return 4 * copies * shape.parameters + 12 * shape.trained(case)


def activations(shape, case, tokens, layer_bytes):
    """One layer more than are kept stands for the temporaries of the backward pass."""
    if "activation_checkpointing" in case:
        return tokens * (4 * shape.hidden * shape.layers + 2 * layer_bytes)
    return tokens * (shape.layers + 1) * layer_bytes


def on_cpu(shape, case, tokens):
    # The engine's float32 copy holds the gradients of a full update.
    engine = 4 * shape.parameters if "lora_rank" in case else 0
    return state(shape, case) + engine + activations(shape, case, tokens, 12 * shape.hidden + 8 * shape.mlp)


def on_gpu(shape, case, tokens, shards):
    # The embeddings, the output layer and two layers are whole: in bfloat16, and with gradients if trained.
    whole = (2 if "lora_rank" in case else 8) * (shape.ends + 2 * shape.layer)
    kept = activations(shape, case, tokens, 22 * shape.hidden + 4 * shape.keys + 8 * shape.mlp)
    return [2 * shape.parameters, state(shape, case) / shards, whole, kept]


def traffic(shape, case, shards):
    """Bytes that a rank receives for each micro-batch, and for each step."""
    if shards == 1:
        return 0, 8 * shape.trained(case)
    gathers = 3 if "kl_coef" in case else 2
    return 2 * gathers * shape.parameters + 4 * shape.trained(case), 4 * shape.parameters


def measure(case):
    from transformers import LlamaForCausalLM  # noqa: F401  (its code is no part of the formula)

    from fastrl.bench import memory
    from fastrl.rewards.scoring import Scorer
    from fastrl.train import TrainConfig, setup
    from fastrl.train.memory import recycling_memory
    from fastrl.train.tasks import Task
    from fastrl.types import Problem

    def problems(digits):
        return [Problem(str(random.Random(i).randrange(10 ** (digits - 1), 10**digits))) for i in range(8)]

    def peak_of(work):
        memory.reset_peak(os.getpid())
        return work(), memory.peak(os.getpid())

    small = {"group_size": 2, "max_tokens": 2, "micro_batch_tokens": 2048, "chat_template": False}
    config = TrainConfig(device="cpu", **small, **case)
    scorer = Scorer([lambda completions: [i % 2 for i in range(len(completions))]])
    with recycling_memory(), tempfile.TemporaryDirectory() as folder:
        _, empty = peak_of(lambda: None)
        loop = setup.make_loop(config, Task(problems(2), [], scorer, None))
        loop.step()  # Adam's moments exist only after a first one
        loop.problems = problems(126)
        (metrics, _), step = peak_of(loop.step)
        _, saving = peak_of(lambda: loop.save_model(Path(folder, "model")))
    tokens = metrics["trained_tokens"]
    sizes = {"formula": on_cpu(SMOL, case, tokens), "step": step - empty, "saving": saving - empty}
    return {"tokens": tokens} | {f"{k}_mib": round(v / MIB) for k, v in (sizes | {"imports": empty}).items()}


def paper(tokens=8192):
    print("model, ranks, case: engine, state, whole, activations, total GiB; GB a micro-batch, a step")
    for shape, ranks in ((SEVEN, 8), (THIRTY_TWO, 64)):
        for case, shards in (
            ({}, ranks),
            (RECOMPUTE, ranks),
            (RECOMPUTE | REFERENCE, ranks),
            (RECOMPUTE | LORA, ranks),
            (RECOMPUTE | LORA, 1),
        ):
            parts = on_gpu(shape, case, tokens, shards)
            sizes = [f"{x / GIB:.1f}" for x in (*parts, sum(parts))]
            moved = [f"{x / 1e9:.1f}" for x in traffic(shape, case, shards)]
            print(f"{shape.parameters / 1e9:.1f}B, {shards} shards, {[*case]}:", *sizes, ";", *moved)


def main(names):
    path = Path(__file__).parent / "results" / "memory.json"
    results = json.loads(path.read_text())["cases"] if path.exists() else {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, result in zip(names, pool.map(measure, [CASES[name] for name in names]), strict=True):
            results[name] = result
            print(name, result, flush=True)
    path.write_text(json.dumps({"format_version": 1, "cases": results}, indent=2) + "\n")


if __name__ == "__main__":
    paper() if "--paper" in sys.argv else main(sys.argv[1:] or [*CASES])
