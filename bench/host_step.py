"""The host's work in one decode step of the GPU runner, beside an earlier release. It needs no GPU.

python -m bench.host_step --release FOLDER [--rounds N] [--out FILE]

FOLDER is a built checkout of release 0.2.0. Each tree runs its own engine in a process of its own, and they
take turns. Only the forward pass is a stub: it draws from English text, so stop strings meet real tokens.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TREE = Path(__file__).resolve().parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, PROMPT_TOKENS, STEPS, TARGET = 256, 2048, 128, 3
METHOD = (
    f"The host's CPU seconds in Engine.step, as a mean over {STEPS} steps of {ROWS} rows with prompts of "
    f"{PROMPT_TOKENS} tokens. The forward pass is a stub. The trees take turns, and a ratio is of medians."
)
STOP = ["</answer>", "\nObservation:"]
CASES = {
    "groups of 8": {"n": 8},
    "groups of 8, stop strings": {"n": 8, "stop": STOP},
    "256 prompts": {"n": 1},
    "256 prompts, stop strings": {"n": 1, "stop": STOP},
}


def stubbed_engine(tokenizer, draws):
    """An engine on the CPU whose core is the GPU's. `draws` gives each step's tokens."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from fastrl.engine import Engine, gpu_runner
    from fastrl.engine.native_core import NativeCore

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, **sizes))
    shapes, cpu = {name: p.shape for name, p in model.named_parameters()}, torch.device("cpu")
    if hasattr(gpu_runner, "GpuDecoder"):
        from fastrl.engine.weights import Weights
        from fastrl.models.families import describe

        spec = describe(model)
        runner = gpu_runner.GpuRunner(spec, Weights.dense(spec, shapes, model.dtype, cpu), ROWS, "reference")
        gpu_runner.GpuDecoder.forward = lambda self, *_: self.results.tokens.copy_(next(draws))
    else:
        architecture, logp = gpu_runner.Architecture.of(model), torch.zeros(ROWS)
        runner = gpu_runner.GpuRunner(architecture, shapes, model.dtype, cpu, "reference")
        runner._forward = lambda _: (next(draws), logp)
    engine = Engine(model, tokenizer, dtype="float32", device="cpu", max_batch=ROWS)
    engine._core = NativeCore(runner, ROWS, 1 << 27)
    return engine


def play():
    """Answers each line of settings with the mean seconds of a step."""
    import torch
    from transformers import AutoTokenizer

    from fastrl.engine import SamplingParams

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    text = torch.tensor(tokenizer.encode((TREE / "README.md").read_text("utf-8")))
    engine = stubbed_engine(tokenizer, itertools.cycle(text[torch.randint(len(text), (4096, ROWS))]))
    for line in sys.stdin:
        params = SamplingParams(max_tokens=1024, **json.loads(line))
        prompts = text[torch.randint(len(text), (ROWS // params.n, PROMPT_TOKENS))].tolist()
        requests = [engine.submit(prompt, params) for prompt in prompts]
        while not engine._pending[requests[-1]][-1].logprobs:
            engine.step()
        start = time.thread_time()
        for _ in range(STEPS):
            engine.step()
        seconds = time.thread_time() - start
        if len(engine._core.scheduler.running) != ROWS:
            raise RuntimeError(f"fewer than {ROWS} rows were decoded")
        for request in requests:
            engine.cancel(request)
        print(seconds / STEPS, flush=True)


def player(tree):
    path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--play"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)


def main():
    from fastrl.bench import machine
    from fastrl.bench.case import Settings

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--release", type=Path, required=True, help="A built checkout of release 0.2.0.")
    parser.add_argument("--rounds", type=int, default=5, help="How many turns each tree takes in each case.")
    parser.add_argument("--out", type=Path, help="A JSON file for the figures.")
    args, cases = parser.parse_args(), {}
    with contextlib.ExitStack() as stack:
        trees = {"fastrl": TREE, "release 0.2.0": args.release.resolve()}
        players = {name: stack.enter_context(player(tree)) for name, tree in trees.items()}
        for case, settings in CASES.items():
            seconds = {name: [] for name in players}
            for _, (name, process) in itertools.product(range(args.rounds), players.items()):
                print(json.dumps(settings), file=process.stdin, flush=True)
                seconds[name].append(float(process.stdout.readline()))
            ours, theirs = map(statistics.median, seconds.values())
            cases[case] = {"seconds": seconds, "ratio": theirs / ours}
            print(f"{case}: {1e3 * ours:.2f} ms a step against {1e3 * theirs:.2f}, {theirs / ours:.1f}x less")
    if args.out:
        here = machine.describe(Settings(scratch=TREE)) | {"threads": 1}
        args.out.write_text(json.dumps({"machine": here, "method": METHOD, "cases": cases}, indent=1) + "\n")
    return int(any(case["ratio"] < TARGET for case in cases.values()))


if __name__ == "__main__":
    sys.exit(play() if sys.argv[1:] == ["--play"] else main())
