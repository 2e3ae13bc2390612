"""Episodes, a loss that reads everything, and what transformers alone makes of them in float64."""

import copy
import random

import tiny
import torch

from fastrl.types import Trajectory, Turn


def episodes(groups=3, seed=0, size=3):
    """Groups that share a prompt, with one to three turns of very different lengths."""
    draw, batch = random.Random(seed), []
    for group in range(groups):
        prompt = tiny.prompts(draw.randint(2, 12), seed=100 * seed + group)[0]
        for _ in range(size):
            tokens, turns = list(prompt), []
            for _ in range(draw.randint(1, 3)):
                length = draw.randint(1, 9 if group == 0 else 3)
                turns.append(Turn(len(tokens), len(tokens) + length, draw.random()))
                tokens += tiny.prompts(length + 2, seed=draw.randrange(999))[0]
            logprobs = [draw.uniform(-7, -5) for turn in turns for _ in range(turn.start, turn.end)]
            batch.append(Trajectory(tokens, turns, logprobs, group))
    return batch


def columns(batch, seed=0):
    generator, width = torch.Generator().manual_seed(seed), max((len(t.logprobs) for t in batch), default=0)
    return {
        "advantages": torch.randn(len(batch), generator=generator),
        "weights": torch.rand(len(batch), width + 2, generator=generator),
    }


def loss(out, advantages, weights):
    entropy, gap = out.entropy, out.logp - out.reference_logp
    gain = (out.logp - out.sampler_logp).exp() * out.mask * advantages[:, None] * weights
    total = (0.3 * gap.square() - gain - 0.1 * entropy).sum() / out.total_actions
    return total, {"entropy": entropy.sum() / out.total_actions, "episodes": len(out.rows)}


def exact(model):
    return copy.deepcopy(model).double()


def distributions(model, episode, temperature=1.0):
    """Returns the log-probs of an episode's actions, and the entropies before them."""
    ids, actions = torch.tensor(episode.token_ids), torch.tensor(episode.actions)
    rows = (model(input_ids=ids[None], use_cache=False).logits[0, actions - 1] / temperature).log_softmax(1)
    return rows.gather(1, ids[actions, None])[:, 0], -(rows.exp() * rows).sum(1)


def plain_loss(model, reference, batch, advantages, weights, temperature=1.0):
    """Returns `loss` over the whole batch, with no fastrl in it."""
    total = 0
    for episode, advantage, row in zip(batch, advantages, weights, strict=True):
        logp, entropy = distributions(model, episode, temperature)
        gap = logp - distributions(reference, episode, temperature)[0].detach()
        gain = (logp - torch.tensor(episode.logprobs)).exp() * advantage * row[: len(logp)]
        total = total + (0.3 * gap.square() - gain - 0.1 * entropy).sum()
    return total / sum(len(episode.logprobs) for episode in batch)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_close(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    scale = max(tensor.abs().max().item() for tensor in theirs.values())
    assert scale > 0
    for name, tensor in theirs.items():
        torch.testing.assert_close(
            ours[name].double(), tensor.double(), atol=tolerance * scale, rtol=0, msg=name
        )
