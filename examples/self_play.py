"""A model sets itself arithmetic problems and learns to solve them, as in Absolute Zero (arXiv 2505.03335).

python examples/self_play.py

As the solver it earns 1 for a right answer. As the proposer it earns 1 less the solver's rate, or 0 if no
answer is right, so it looks for what can just be solved. Every method gets the same number of solver tokens.
"""

import argparse
import contextlib
import json
import math
import operator
import random
import re

import torch

import fastrl

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROBLEM = re.compile(r"(0|[1-9]\d?)([-+*])(0|[1-9]\d?)")
EXAMPLES = "12+5=17\n6*14=84\n9-3=6\n"  # what a problem follows when it is solved
EXERCISES = "Exercises:\n12+5=\n6*14=\n9-3=\n"  # and when it is proposed
PROBLEMS, ANSWERS = 12, 8  # in a step, and for each problem


def answer(problem):
    left, sign, right = PROBLEM.fullmatch(problem).groups()
    return str(OPERATORS[sign](int(left), int(right)))


def uniform(draws):
    """Draws the operator and each number's count of digits evenly, so that easy problems are common too."""
    left, right = (draws.choice([draws.randint(0, 9), draws.randint(10, 99)]) for _ in range(2))
    return f"{left}{draws.choice([*OPERATORS])}{right}"


def sample(learner, prompts, characters, end, draws, **settings):
    """Samples only these characters, up to `end`."""
    *ids, stop = (learner.tokenizer.encode(c, add_special_tokens=False)[-1] for c in characters + end)
    limits = {"allowed_token_ids": [*ids, stop], "stop_token_ids": [stop], "max_tokens": 6}
    params = fastrl.SamplingParams(seed=draws.getrandbits(32), **limits, **settings)
    return learner.engine.generate(prompts, params)


def solve(learner, problems, draws, **settings):
    """Returns the answers in one list, and [problems, answers] rewards."""
    groups = sample(learner, [f"{EXAMPLES}{p}=" for p in problems], "-0123456789", "\n", draws, **settings)
    rewards = [[float(c.text == answer(p)) for c in group] for p, group in zip(problems, groups, strict=True)]
    return [completion for group in groups for completion in group], torch.tensor(rewards)


def reinforce(out, advantages):
    return -(out.logp * advantages[:, None]).sum() / out.total_episodes


def train(learner, proposer, held_out, budget, draws):
    """Returns the share of the problems that taught something, by getting both right and wrong answers."""
    spent, mixed = 0, []
    for _ in range(budget // (PROBLEMS * ANSWERS)):
        if proposer == "uniform":
            texts = [uniform(draws) for _ in range(3 * PROBLEMS)]
        else:
            with learner.sampling_from_reference() if proposer == "frozen" else contextlib.nullcontext():
                (written,) = sample(learner, [EXERCISES], "+-*0123456789", "=", draws, n=3 * PROBLEMS)
            texts = [completion.text for completion in written]
        problems = [t for t in dict.fromkeys(texts) if PROBLEM.fullmatch(t) and t not in held_out][:PROBLEMS]
        if not problems:
            continue
        answers, rewards = solve(learner, problems, draws, n=ANSWERS)
        advantages, rates = (rewards - rewards.mean(1, keepdim=True)).flatten(), rewards.mean(1)
        learner.forward_backward(answers, reinforce, advantages=advantages, active=advantages != 0)
        if proposer == "learnt":
            earned = torch.where(rates > 0, 1 - rates, 0)
            proposals = [written[texts.index(problem)] for problem in problems]
            learner.forward_backward(proposals, reinforce, advantages=earned - earned.mean())
        learner.step()
        mixed += ((rates > 0) & (rates < 1)).tolist()
        if (spent := spent + sum(len(completion.token_ids) for completion in answers)) >= budget:
            break
    return sum(mixed) / max(1, len(mixed))


def accuracy(learner, problems):
    """Returns the chance that an answer sampled freely is right. It is computed, so it has no noise."""
    encode = learner.tokenizer.encode
    episodes = [
        fastrl.Trajectory.of(encode(f"{EXAMPLES}{p}="), encode(f"{answer(p)}\n", add_special_tokens=False))
        for p in problems
    ]
    return math.fsum(learner.logprobs(episodes).sum(1).exp().tolist()) / len(problems)


def run(model, seed, budget=3000, tests=150, lr=3e-4, dtype="auto"):
    draws = random.Random("test")
    held_out = sorted({uniform(draws) for _ in range(tests)})
    scores, mixed = {}, {}
    for proposer in ("uniform", "frozen", "learnt"):
        learner = fastrl.Learner.from_pretrained(model, dtype=dtype, lora_rank=8, learning_rate=lr, seed=seed)
        if not scores:
            scores["untrained"] = accuracy(learner, held_out)
        mixed[proposer] = train(learner, proposer, held_out, budget, random.Random(seed))
        scores[proposer] = accuracy(learner, held_out)
    return {"accuracy": scores, "problems with a gradient": mixed}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        print(json.dumps({"seed": seed} | run(args.model, seed, dtype=args.dtype)), flush=True)
