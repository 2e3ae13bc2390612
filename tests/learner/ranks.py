"""What the tests have each of two forked processes do."""

import runpy
from pathlib import Path

import tiny
import torch
from learner import batches
from learner.test_gradients import classifier
from learner.test_long_prompts import large_groups

from fastrl import Learner, SamplingParams
from fastrl.learner.losses import reward_loss, supervised_loss
from fastrl.parallel import Ranks, sharding


def _state(learner):
    return {name: sharding.whole(x).clone().numpy() for name, x in learner.state_dict().items()}


def _loss(out, advantages, weights):
    """Only some micro-batches ask for the reference."""
    total = (out.values * weights - advantages[:, None]).square().mul(out.mask).sum() / out.total_actions
    total = total - (out.logp * advantages[:, None]).sum() / out.total_actions
    if (weights[:, 0] > 0.6).any():
        total = total + ((out.logp - out.reference_logp) * (weights[:, :1] > 0.6)).square().sum()
    return total, {"episodes": len(out.rows)}


def steps(model, options):
    """Trains on an uneven split, on a batch that one rank has all of, and on nothing."""
    options = {"learning_rate": 1e-3, "max_grad_norm": 0.01, "micro_batch_tokens": 30} | options
    learner, results = Learner(tiny.model(**model), value_head=True, **options), []
    rank, size = learner.ranks.rank, learner.ranks.size
    for seed, (groups, border) in enumerate([(4, 3), (1, 0), (0, 0)]):
        batch = batches.episodes(groups, seed)
        own = (
            slice(None) if size == 1 or learner.split_batches else [slice(border), slice(border, None)][rank]
        )
        columns = {name: column[own] for name, column in batches.columns(batch).items()}
        results.append(learner.forward_backward(batch[own], _loss, **columns) | learner.step())
    (samples,) = learner.engine.generate(
        tiny.prompts(5), SamplingParams(n=2, max_tokens=4, seed=0, ignore_eos=True)
    )
    logp = [learner.logprobs(samples), learner.logprobs(samples, reference=True)]
    held = sum((p.to_local() if sharding.is_sharded(p) else p).numel() for p in learner.model.parameters())
    return (
        results,
        _state(learner),
        torch.stack([torch.tensor([c.logprobs for c in samples]), *logp]).numpy(),
        held,
    )


def shared_prompts(options):
    """One rank has two groups that share their prompts between micro-batches, and the other a small one."""
    learner = Learner(tiny.model(), value_head=True, micro_batch_tokens=30, reference=True, **options)
    batch = large_groups()
    own = [i for i, t in enumerate(batch) if learner.ranks.size == 1 or t.group % 2 == learner.ranks.rank]
    columns = {name: column[own] for name, column in batches.columns(batch).items()}
    for _ in range(2):
        metrics = learner.forward_backward([batch[i] for i in own], _loss, **columns) | learner.step(1e-3)
    return metrics, _state(learner)


def reward_steps(kind, options):
    torch.manual_seed(0)
    learner = Learner(
        classifier(kind), learning_rate=1e-3, micro_batch_tokens=1, split_batches=True, **options
    )
    metrics = learner.forward_backward(batches.episodes(3, size=2), reward_loss, together=2) | learner.step()
    return metrics, _state(learner)


def saves(folder, options):
    learner = Learner(tiny.model(tie_word_embeddings=True), learning_rate=1e-2, split_batches=True, **options)
    learner.forward_backward(batches.episodes(), supervised_loss)
    learner.step()
    learner.save(folder / "saved")
    learner.save(folder / "merged", merge=True)
    return (
        learner.save_shards(folder / "shards"),
        _state(learner),
        learner.logprobs(batches.episodes()).numpy(),
    )


def fails_on_rank_1(options):
    learner = Learner(tiny.model(seed=Ranks.join().rank), micro_batch_tokens=1, **options)
    rank, batch = learner.ranks.rank, batches.episodes(1)
    try:
        learner.forward_backward(batch, lambda out: out.logp.sum() * (1 / (rank * out.rows.item() - 1)))
    except ZeroDivisionError as error:
        notes = error.__notes__
    return notes, learner.step()["grad_norm"], learner.logprobs(batch).numpy()


def own_loop(model):
    train = runpy.run_path(Path(__file__).parents[2] / "examples/own_loop.py")["train"]
    return list(train(model, 2, lambda text, answer: float(len(text.encode()) % 3)))
