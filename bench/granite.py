"""Checks a real mixture of experts: it agrees with transformers, and a LoRA run on it learns.

python -m bench.granite [--steps 8] [--out FILE]

The reward is for giving a sum within ten tokens, which the model's longer phrasings do not leave room for.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path
from statistics import mean

import peft
import torch
from transformers import AutoModelForCausalLM

from fastrl import Learner, SamplingParams
from fastrl.bench.family_cases import GRANITE

PROMPTS, SAMPLES = 4, 8


def questions(count, draw):
    pairs = [(draw.randint(2, 40), draw.randint(2, 40)) for _ in range(count)]
    return [([{"role": "user", "content": f"What is {a} + {b}?"}], a + b) for a, b in pairs]


def sample(learner, asked, samples, seed):
    """Returns the replies, and for each question which of them end with the answer."""
    params = SamplingParams(n=samples, max_tokens=10, seed=seed)
    groups = learner.engine.generate([chat for chat, _ in asked], params)
    rewards = [
        [float(re.findall(r"\d+", reply.text)[-1:] == [str(answer)]) for reply in group]
        for group, (_, answer) in zip(groups, asked, strict=True)
    ]
    return [reply for group in groups for reply in group], torch.tensor(rewards)


def largest_gaps(learner, model, replies):
    """Returns how far the engine's log-probs and the training pass's are from the model's, in nats."""
    engine = trained = 0.0
    for reply, ours in zip(replies, learner.logprobs(replies), strict=True):
        count, ids = len(reply.token_ids), torch.tensor([reply.prompt_token_ids + reply.token_ids])
        with torch.no_grad():
            logits = model(input_ids=ids[:, :-1], logits_to_keep=count).logits[0]
        theirs = logits.log_softmax(1)[range(count), reply.token_ids]
        engine = max(engine, (torch.tensor(reply.logprobs) - theirs).abs().max().item())
        trained = max(trained, (ours[:count] - theirs).abs().max().item())
    return {"engine": engine, "training pass": trained}


def loss(out, advantages):
    return -(out.logp * advantages[:, None]).sum() / out.total_actions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    learner = Learner.from_pretrained(
        GRANITE, device="cpu", dtype="float32", lora_rank=16, learning_rate=1e-4
    )
    draw, result = random.Random(0), {"model": GRANITE, "native": learner.engine.native, "rewards": []}
    held_out = questions(16, draw)

    def evaluate(name, model):
        replies, rewards = sample(learner, held_out, SAMPLES, 0)
        result[name] = {
            "held-out accuracy": mean((rewards >= 1).flatten().tolist()),
            "largest gap to transformers": largest_gaps(learner, model, replies[:: 4 * SAMPLES]),
            "replies": [reply.text for reply in replies[:: 4 * SAMPLES]],
        }
        print(name, result[name], flush=True)

    base = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    evaluate("before", base)
    for step in range(args.steps):
        replies, rewards = sample(learner, questions(PROMPTS, draw), SAMPLES, step + 1)
        learner.forward_backward(
            replies, loss, advantages=(rewards - rewards.mean(1, keepdim=True)).flatten()
        )
        result["rewards"].append(rewards.mean().item())
        print(step + 1, f"reward {rewards.mean():.2f}", learner.step(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        learner.save(folder)
        evaluate("after, with the adapter loaded by peft", peft.PeftModel.from_pretrained(base, folder))
    if args.out:
        args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
