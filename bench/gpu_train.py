"""Teaches a random-weight model to write even tokens. Usage: gpu_train.py DEVICE REPORT"""

import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from fastrl import Learner, SamplingParams
from fastrl.learner.losses import policy_gradient_loss

LEAST_RISE = 0.2  # from about 0.5; the mean of three steps has a standard error of 0.01 to 0.02
MOST_GAP = 0.05  # between the sampler's and the learner's log-probs, for the mean token of any step


def steps_of(device: str) -> Iterator[dict[str, Any]]:
    small = device == "cpu"
    width, vocab, tokens, steps, rate = (32, 16, 4, 20, 1e-2) if small else (256, 256, 16, 40, 1e-3)
    torch.manual_seed(0)
    shape = Qwen3Config(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=width // 4,
        max_position_embeddings=256,
    )
    learner = Learner(Qwen3ForCausalLM(shape), learning_rate=rate, dtype="bfloat16", device=device)
    for _ in range(steps):
        prompts = torch.randint(vocab, (8, 2 * tokens + 5)).tolist()
        groups = learner.engine.generate(prompts, SamplingParams(n=8, max_tokens=tokens, ignore_eos=True))
        rewards = torch.tensor([[fmean(t % 2 == 0 for t in x.token_ids) for x in group] for group in groups])
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        episodes = [episode for group in groups for episode in group]
        metrics = learner.forward_backward(episodes, policy_gradient_loss, advantages=advantages)
        learner.step()
        state = {str(tensor.dtype) for tensor in learner.state_dict().values()}
        yield metrics | {"reward": rewards.mean().item(), "state": state}


def train(device: str) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        steps = list(steps_of(device))
    rewards, gaps = ([step[key] for step in steps] for key in ("reward", "sampler_gap"))
    before, after = fmean(rewards[:3]), fmean(rewards[-3:])

    faults = [str(warning.message) for warning in caught if str(warning.message).startswith("fastrl:")]
    if not after >= before + LEAST_RISE:
        faults.append(f"the reward went from {before:.2f} to {after:.2f}, and must rise by {LEAST_RISE}")
    if not all(gap <= MOST_GAP for gap in gaps):
        faults.append(f"the sampler's log-probs are more than {MOST_GAP} from the learner's")
    if steps[-1]["state"] != {"torch.float32"}:
        faults.append(f"the weights and the optimiser's state are {sorted(steps[-1]['state'])}, not float32")
    return {
        "faults": faults,
        "reward_before": before,
        "reward_after": after,
        "largest_sampler_gap": max(gaps),
        "rewards": rewards,
        "sampler_gaps": gaps,
    }


if __name__ == "__main__":
    report = train(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(report))
    sys.exit("\n".join(report["faults"]) or 0)
