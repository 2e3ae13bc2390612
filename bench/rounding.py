"""How much of one RL step reaches each narrow copy of the weights: python -m bench.rounding [--model NAME]

The step changes the log-probs of its own samples. The figure is the slope of that change in a copy against
the change in float32, so 100% means that the step arrives whole on average.
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM

from fastrl import Engine, Learner, SamplingParams
from fastrl.bench.case import Settings

QUESTIONS = ["What is 17 + 25?", "Name a river.", "Is the film 'Up' sad?", "Why is the sky blue?"]


def scores(engine, samples):
    scored = engine.score([c.prompt_token_ids for c in samples], [c.token_ids for c in samples])
    return torch.tensor([logp for c in scored for logp in c.logprobs])


def saved(learner, dtype, rounded=None):
    """As another program would load it: in `rounded`, which transformers rounds to nearest."""
    with tempfile.TemporaryDirectory() as folder:
        learner.save(folder, merge=True, dtype=dtype)
        return Engine(AutoModelForCausalLM.from_pretrained(folder, dtype=rounded or dtype), dtype="float32")


def loaded(learner, dtype):
    with tempfile.TemporaryDirectory() as folder:
        learner.save(folder, merge=True)
        return Engine.from_pretrained(folder, dtype)


COPIES = {
    "float32": lambda learner: learner.engine,
    "a bfloat16 engine": lambda learner: loaded(learner, "bfloat16"),
    "an int8 engine": lambda learner: loaded(learner, "int8"),
    "saved in bfloat16": lambda learner: saved(learner, torch.bfloat16),
    "rounded to nearest": lambda learner: saved(learner, torch.float32, torch.bfloat16),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--learning-rate", type=float, default=3e-6)
    parser.add_argument("--lora-rank", type=int, default=0, help="The copies have the adapter merged in.")
    options = vars(parser.parse_args())
    options |= {"dtype": "float32", "device": "cpu", "reference": False}
    learner = Learner.from_pretrained(options.pop("model"), **options)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    groups = learner.engine.generate(chats, SamplingParams(n=4, max_tokens=16, seed=0))
    samples = [sample for group in groups for sample in group]
    before = {name: scores(make(learner), samples) for name, make in COPIES.items()}
    advantages = torch.tensor([1.0, -1.0] * (len(samples) // 2))
    learner.forward_backward(
        samples, lambda out, gains: -(out.logp * gains[:, None]).mean(), gains=advantages
    )
    learner.step()
    changes = {name: scores(make(learner), samples) - before[name] for name, make in COPIES.items()}
    exact = changes.pop("float32")
    print(f"{len(exact)} log-probs moved by {exact.abs().mean():.2g} nats on average")
    for name, change in changes.items():
        print(f"{name:20}{change @ exact / (exact @ exact):6.0%}")


if __name__ == "__main__":
    main()
