"""What the tests have each of two forked processes do."""

import os
import random
import resource
import signal
import sys

import forked
import tiny
import torch
import torch.distributed as dist

from fastrl.train import TrainConfig, distributed
from fastrl.train.distributed import launch, sharding
from fastrl.train.distributed.learners import ParallelLearner, ShardedLearner
from fastrl.train.learner import Learner
from fastrl.types import Trajectory, Turn


def connect(rank, file):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    launch.GRACE_SECONDS = 0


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
    if how == "alone":
        learner = Learner(tiny.model(**model), config, autocast)
    else:
        kind = ShardedLearner if how == "sharded" else ParallelLearner
        learner = kind(tiny.model(**model), config, autocast, distributed.join(config))
    pack, packed, results = learner.pack, [], []
    learner.pack = lambda batch: packed.append(pack(batch)) or packed[-1]
    for seed, groups in enumerate(batches):
        metrics, state = learner.update(episodes(groups, seed)), {}
        for name, parameter in learner.named_parameters().items():
            state[f"weight/{name}"] = _whole(parameter)
            state[f"exp_avg/{name}"] = _whole(learner.optimizer.state[parameter]["exp_avg"])
        own = sum(len(batch.members) for batch in packed[-1])
        results.append((metrics, learner.advantages.numpy(), own, state))
    held = sum((p.to_local() if sharding.is_sharded(p) else p).numel() for p in learner.model.parameters())
    return results, held


def _whole(tensor):
    return (tensor.full_tensor() if sharding.is_sharded(tensor) else tensor).detach().clone().numpy()


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or hard, hard))


def short_of_memory(line):
    """In the second step's backward pass."""
    calls, backward = [], torch.Tensor.backward

    def failing(loss):
        calls.append(loss)
        if len(calls) == 2:
            raise MemoryError("no room")
        backward(loss)

    torch.Tensor.backward = failing
    return forked.fastrl(line)
