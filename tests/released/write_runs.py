"""Wrote runs/. It needs release 0.2.0 (50ecc0b) as `fastrl`, and that commit's tests/ on the path.

    python write_runs.py [KIND ...]

Each command runs to its end. runs/KIND/run is its folder as a kill just after one checkpoint would have
left it, and runs/KIND/end.safetensors holds the weights that it went on to reach.
"""

import json
import multiprocessing
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import tiny
import torch

import fastrl.cli.train
from fastrl.train import checkpoints

RUNS = Path(__file__).absolute().with_name("runs")
SHARED = ("start", "jobs.py", "problems.jsonl", "pairs.jsonl")
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

COMMON = "--steps 4 --save-every 2 --eval-size 3 --learning-rate 0.003 --device cpu"
RL = f"{COMMON} --max-tokens 3 --prompts-per-step 3"
ONE_TURN = f"train --model start {RL} --group-size 4 --data problems.jsonl"
TURNS = f"train --model start {RL} --group-size 2 --env jobs.py:Talk"
OFFLINE = f"--model start {COMMON} --data pairs.jsonl --batch-size 6"
TASKS = [{"name": "low", "reward": "jobs.py:low"}, {"name": "high", "reward": "jobs.py:high", "steps": 3}]
STAGES = f"{ONE_TURN} --steps 2 --save-every 1 --tasks {shlex.join(map(json.dumps, TASKS))}"
CHAIN = (
    f"{ONE_TURN} --algorithm ppo --kl-coef 0.1 --judge jobs.py:plainer --sft-data problems.jsonl "
    "--sft-steps 2 --sft-episodes 3 --reward-pairs 32 --reward-epochs 2 --reward-learning-rate 0.003"
)
SEA = "--algorithm sea --group-size 4 --ensemble-size 2 --burn-in 1 --replay-updates 1"

# The command, and the folder and step of the checkpoint at which it is stopped.
KINDS = {
    "plain": (f"{ONE_TURN} --reward jobs.py:low --algorithm grpo --kl-coef 0.1 --kl-target 0.01", "run", 2),
    "dapo": (f"{ONE_TURN} --reward jobs.py:low --algorithm dapo --group-size 2 --epochs 2", "run", 2),
    "ppo": (f"{TURNS} --algorithm ppo --kl-coef 0.1 --epochs 2 --weight-decay 0.1", "run", 2),
    "lora": (f"{ONE_TURN} --reward jobs.py:low --algorithm rloo --kl-coef 0.1 --lora-rank 2", "run", 2),
    "sft": (f"sft {OFFLINE} --answer-column chosen", "run", 2),
    "reward": (f"reward {OFFLINE}", "run", 2),
    "dpo": (f"dpo {OFFLINE}", "run", 2),
    "sea": (f"{ONE_TURN} --judge jobs.py:plainer {SEA}", "run", 2),
    "recipe": (f"train mtpo {COMMON} --model scratch:1x32 --prompts-per-step 2 --lora-rank 2", "run", 2),
    "mtpo": (f"{TURNS} --algorithm mtpo --judge jobs.py:plainer --kl-coef 0.05", "run", 2),
    "rlhf": (CHAIN, "run", 2),
    "rlhf-early": (CHAIN, "run/reward", 2),
    "tasks": (STAGES, "run", 3),
    "tasks-early": (STAGES, "run", 1),
    "fsdp": (f"{ONE_TURN} --reward jobs.py:low --algorithm ppo --fsdp", "run", 2),
}


def write_inputs():
    tiny.save(RUNS / "start", **SIZES, num_key_value_heads=1, tie_word_embeddings=True)
    problems = [{"question": f"{i} + {i % 7}?", "answer": str(i + i % 7)} for i in range(14)]
    pairs = [{"prompt": f"{i} + 1?", "chosen": str(i + 1), "rejected": f"not {i}"} for i in range(20)]
    for name, rows in (("problems.jsonl", problems), ("pairs.jsonl", pairs)):
        (RUNS / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(kind, rank, ranks):
    line, folder, step = KINDS[kind]
    torch.set_num_threads(1)
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/ranks", rank=rank, world_size=2)
    save = checkpoints.save

    def save_and_copy(run, loop, baseline):
        save(run, loop, baseline)
        if (str(run.path), loop.steps_done) == (folder, step):
            shutil.copytree("run", RUNS / kind / "run")

    checkpoints.save = save_and_copy
    sys.exit(fastrl.cli.main([*shlex.split(line), "--out", "run"]))


def write_run(kind):
    shutil.rmtree(RUNS / kind, ignore_errors=True)
    os.chdir(tempfile.mkdtemp())
    for name in SHARED:
        (shutil.copytree if name == "start" else shutil.copy)(RUNS / name, name)
    ranks, fork = 2 if kind == "fsdp" else 1, multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(kind, rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        return print(f"{kind} FAILED")
    adapter = Path("run/adapter/adapter_model.safetensors")
    shutil.copy(
        adapter if adapter.exists() else "run/model/model.safetensors", RUNS / kind / "end.safetensors"
    )
    shutil.copy("run/metrics.jsonl", RUNS / kind / "end.jsonl")
    # A run keeps its two newest checkpoints. The older, and those of a finished stage, are never read.
    for folder in (RUNS / kind).rglob("checkpoints"):
        going_on = folder.parent == RUNS / kind / KINDS[kind][1]
        for path in checkpoints.saved(folder.parent)[: -1 if going_on else None]:
            path.unlink()


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_inputs()
    from torch import _dynamo  # noqa: F401  (once, and not in each fork)

    for kind in sys.argv[1:] or KINDS:
        write_run(kind)
