"""What the tests have each of two forked processes do."""

import itertools
import os
import random
import resource
import signal
from unittest.mock import patch

import forked
import tiny
import torch

from fastrl import Learner
from fastrl.algorithms import ALGORITHMS
from fastrl.models import hidden
from fastrl.parallel import Ranks, sharding
from fastrl.run import run
from fastrl.train import TrainConfig, setup
from fastrl.train.policy_update import PolicyUpdate, learner_options
from fastrl.types import Trajectory, Turn


def connect(rank, file):
    forked.connect(rank, file)
    run.GRACE_SECONDS = 0


def episodes(groups, seed):
    """Groups of three, of very different lengths. "flat" has equal rewards, and "lost" none."""
    draw, batch = random.Random(seed), []
    for group, kind in enumerate(groups):
        prompt = tiny.prompts(draw.randint(2, 12), seed=group)[0]
        for _ in range(3):
            tokens, turns = list(prompt), []
            for _ in range(1 if kind == "flat" else draw.randint(1, 3)):
                length = draw.randint(1, 12 if group == 0 else 2)
                reward = {"flat": 1.0, "lost": None, "live": draw.random()}[kind]
                turns.append(Turn(len(tokens), len(tokens) + length, reward))
                tokens += tiny.prompts(length + 2, seed=draw.randrange(999))[0]
            logprobs = [draw.uniform(-7, -5) for turn in turns for _ in range(turn.start, turn.end)]
            batch.append(Trajectory(tokens, turns, logprobs, group, draw.random() < 0.5))
    return batch


def updates(how, settings, model, batches, autocast=False):
    """For each batch: the metrics, the advantages, the tokens that this rank trained on, and the state."""
    config = TrainConfig(learning_rate=1e-3, max_grad_norm=0.01, micro_batch_tokens=40, **settings)
    algorithm, results, rows = ALGORITHMS[config.algorithm], [], set()
    options = setup.learner_options(config) | learner_options(config, algorithm) | {"fsdp": how == "sharded"}
    options |= {
        "dtype": "bfloat16" if autocast else "float32",
        "ranks": Ranks.alone() if how == "alone" else None,
    }
    learner = Learner(tiny.model(**model), **options)
    update = PolicyUpdate(learner, config, algorithm)
    loss = update._loss
    update._loss = lambda out, **columns: rows.update(out.rows.tolist()) or loss(out, **columns)
    for seed, groups in enumerate(batches):
        rows.clear()
        metrics = update(episodes(groups, seed))
        state = {
            name: _whole(x)
            for name, x in learner.state_dict().items()
            if name.startswith(("weight/", "exp_avg/"))
        }
        results.append((metrics, update.advantages.numpy(), len(rows), state))
    held = sum((p.to_local() if sharding.is_sharded(p) else p).numel() for p in learner.model.parameters())
    return results, held


def layer_input_dtypes():
    """Of the residual stream that each layer of a sharded bfloat16 pass is given."""
    learner, dtypes, layer = Learner(tiny.model(), dtype="bfloat16", fsdp=True), [], hidden.fused_layer
    with patch.object(hidden, "fused_layer", lambda x, *rest: dtypes.append(x.dtype) or layer(x, *rest)):
        learner.logprobs(episodes(["flat"], 0))
    return set(map(str, dtypes))


def _whole(tensor):
    return (tensor.full_tensor() if sharding.is_sharded(tensor) else tensor).detach().clone().numpy()


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or hard, hard))


def failing_once(line, error):
    """In the second backward pass."""
    calls, backward = itertools.count(1), torch.autograd.backward

    def failing(*args, **options):
        if next(calls) == 2:
            raise error
        backward(*args, **options)

    with patch.object(torch.autograd, "backward", failing):
        return forked.fastrl(line)


def killed_in_second_save(line):
    from torch.distributed import checkpoint

    calls, save = itertools.count(1), checkpoint.save

    def dying(*args, **options):
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return save(*args, **options)

    with patch.object(checkpoint, "save", dying):
        return forked.fastrl(line)
