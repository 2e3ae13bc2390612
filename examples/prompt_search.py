"""RL writes a prompt for a frozen classifier, as in RLPrompt (arXiv 2205.12548).

python examples/prompt_search.py sst2.jsonl

Each row has a `sentence` and a `label` of 0 or 1. The classifier reads the sentence and then the prompt, and
answers with the likelier of two words. The policy is an adapter, so one model serves as both.
"""

import argparse
import json
import random
from pathlib import Path

import torch

import fastrl

WORDS = (" terrible", " great")
FIXED_PROMPT = " It was"  # the usual one for these words
OPENING = "A film review. In short:"  # what the policy continues


def margins(learner, prompts, rows):
    """[prompts, rows]: the frozen model's probability of the right word, less that of the wrong one."""
    encode = learner.engine.encode
    words = [learner.tokenizer.encode(word, add_special_tokens=False) for word in WORDS]
    sentences = [encode(f"Review: {row['sentence']}.") for row in rows]
    episodes = [
        fastrl.Trajectory.of(sentence + prompt, word, group=index)  # a group computes its sentence once
        for prompt in prompts
        for index, sentence in enumerate(sentences)
        for word in words
    ]
    shares = learner.logprobs(episodes, reference=True).sum(1).view(len(prompts), len(rows), 2).softmax(2)
    return (shares[..., 1] - shares[..., 0]) * torch.tensor([2 * row["label"] - 1 for row in rows])


def reinforce(out, advantages):
    return -(out.logp * advantages[:, None]).sum() / out.total_actions


def search(learner, rows, steps, prompts, learn, seed):
    """Returns the best prompt that was tried, and each step's mean margin. Without `learn` it only draws."""
    tried, curve = [], []
    for step in range(steps):
        params = fastrl.SamplingParams(
            n=prompts, max_tokens=3, top_k=256, ignore_eos=True, seed=1000 * seed + step
        )
        (group,) = learner.engine.generate([OPENING], params)
        rewards = margins(learner, [completion.token_ids for completion in group], rows)
        tried += zip(rewards.mean(1).tolist(), [completion.token_ids for completion in group], strict=True)
        curve.append(round(rewards.mean().item(), 3))
        if learn:
            # Some sentences are easy under any prompt, so rewards are standardised for each sentence.
            advantages = ((rewards - rewards.mean(0)) / (rewards.std(0) + 1e-6)).mean(1)
            learner.forward_backward(group, reinforce, advantages=advantages)
            learner.step()
    return max(tried)[1], curve


def run(model, rows, seed, steps=12, prompts=12, shots=6, held_out=200, lr=1e-3, dtype="auto"):
    """Searches with `shots` sentences of each label, and returns each method's accuracy on others."""
    rows = random.Random(seed).sample(rows, len(rows))
    known = [row for label in (0, 1) for row in [row for row in rows if row["label"] == label][:shots]]
    unseen = [row for row in rows if row not in known][:held_out]
    learner = fastrl.Learner.from_pretrained(model, dtype=dtype, lora_rank=8, learning_rate=lr, seed=seed)

    found = {"fixed prompt": learner.tokenizer.encode(FIXED_PROMPT, add_special_tokens=False)}
    curves = {}
    for name, learn in (("random search", False), ("RL", True)):  # in this order, as RL changes the policy
        found[name], curves[name] = search(learner, known, steps, prompts, learn, seed)
    accuracy = (margins(learner, [*found.values()], unseen) > 0).double().mean(1)
    return {
        "accuracy": dict(zip(found, accuracy.tolist(), strict=True)),
        "prompt": {name: learner.tokenizer.decode(ids) for name, ids in found.items()},
        "margin by step": curves,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    data = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()]
    for seed in args.seeds:
        print(json.dumps({"seed": seed} | run(args.model, data, seed, dtype=args.dtype)), flush=True)
