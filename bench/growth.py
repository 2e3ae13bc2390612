"""How a step grows with each of its sizes, up to ten times the usual: python -m bench.growth

The model is random, with two layers of SmolLM2-135M's and a small vocabulary. Only attention should make a
token dearer. It fails if a step trains more than 5% over the tokens of its tree.
"""

import argparse
import itertools
import os
import random
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fastrl import Learner, SamplingParams
from fastrl.bench import memory, report
from fastrl.bench.models import SMOLLM2
from fastrl.models.packing import tree_size
from fastrl.train.parts import Batch
from fastrl.train.ranked_pairs import RankedPairs
from fastrl.types import Trajectory, Turn

USUAL = {"prompt": 128, "answer": 64, "group": 8, "turns": 1, "ranking": 2}
FACTORS, VOCAB, OBSERVATION = (1, 2, 5, 10), 4096, 32


def tokens(count):
    return random.choices(range(VOCAB), k=count)


def sampled(learner, prompt, answer, group, turns):
    params = SamplingParams(max_tokens=answer, ignore_eos=True)
    contexts, spans = [tokens(prompt)] * group, []
    for turn in range(turns):
        contexts = [ids + tokens(OBSERVATION if turn else 0) for ids in contexts]
        spans.append(Turn(len(contexts[0]), len(contexts[0]) + answer, None))
        replies = learner.engine.generate(contexts, params)
        contexts = [ids + reply.token_ids for ids, (reply,) in zip(contexts, replies, strict=True)]
    return [Trajectory(ids, spans, [], 0) for ids in contexts]


def ranked(prompt, answer, ranking):
    """Every pair of a ranking, as dpo trains on them."""
    start = tokens(prompt)
    answers = [Trajectory.of(start, tokens(answer)) for _ in range(ranking)]
    return [*itertools.chain(*itertools.combinations(answers, 2))]


def step(learner, axis, prompt, answer, group, turns, ranking):
    if axis == "ranking":
        episodes = ranked(prompt, answer, ranking)
        dpo = RankedPairs(learner, {"kind": "dpo", "beta": 0.1, "label_smoothing": 0.0})
        metrics = dpo.update(Batch(episodes, [2] * (len(episodes) // 2)), 1e-6)
    else:
        episodes = sampled(learner, prompt, answer, group, turns)
        metrics = learner.forward_backward(episodes, lambda out: out.logp.mean())
        learner.step()
    return tree_size(episodes), int(metrics["trained_tokens"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    shape = SMOLLM2 | {"vocab_size": VOCAB, "num_hidden_layers": parser.parse_args().layers}
    random.seed(0), torch.manual_seed(0)
    learner = Learner(LlamaForCausalLM(LlamaConfig(**shape)), device="cpu", reference=True)
    step(learner, "", **USUAL)
    rows, excess = [], 0.0
    for axis, factor in itertools.product(USUAL, FACTORS):
        memory.return_freed(), memory.reset_peak(os.getpid())
        start = time.perf_counter()
        tree, trained = step(learner, axis, **USUAL | {axis: factor * USUAL[axis]})
        seconds, excess = time.perf_counter() - start, max(excess, trained / tree - 1)
        figures = (
            report.duration(seconds),
            report.duration(seconds / tree),
            report.size(memory.peak(os.getpid())),
        )
        rows.append([axis, *map(str, (factor * USUAL[axis], tree, trained)), *figures])
    print(report.table(("size", "value", "tree", "trained", "step", "a token", "peak memory"), rows))
    sys.exit(excess > 0.05)


if __name__ == "__main__":
    main()
