"""Teaches SmolLM2 to add, with a loss of its own. It also runs under `torchrun --nproc-per-node 2`."""

import random
import re

import torch

import fastrl


def reward(text, answer):
    return float(re.findall(r"\d+", text)[-1:] == [answer])


def loss(out, advantages):
    """REINFORCE, with a truncated weight for the gap between the sampler and the learner."""
    weights = (out.logp.detach() - out.sampler_logp).exp().clamp(max=2)
    return -(weights * advantages[:, None] * out.logp).sum() / out.total_actions


def train(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=60, reward=reward):
    learner = fastrl.Learner.from_pretrained(name, learning_rate=1e-5)
    ranks, draws = learner.ranks, random.Random(0)
    for step in range(steps):
        sums = [(draws.randint(0, 30), draws.randint(0, 30)) for _ in range(8)][ranks.rank :: ranks.size]
        prompts = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
        groups = learner.engine.generate(prompts, fastrl.SamplingParams(n=8, max_tokens=12, seed=step))
        episodes = [completion for group in groups for completion in group]
        rewards = torch.tensor([reward(c.text, str(sum(sums[i // 8]))) for i, c in enumerate(episodes)])
        advantages = rewards - rewards.view(-1, 8).mean(1).repeat_interleave(8)
        metrics = learner.forward_backward(episodes, loss, advantages=advantages, active=advantages != 0)
        yield {"reward": sum(ranks.gather(rewards.sum().item())) / 64} | metrics | learner.step()
    learner.save("runs/own-loop")


if __name__ == "__main__":
    for step, metrics in enumerate(train(), 1):
        print(f"step {step}  reward {metrics['reward']:.2f}  gradient norm {metrics['grad_norm']:.2f}")
