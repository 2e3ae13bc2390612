"""A model is the policy over a text world's legal actions, as in GLAM (arXiv 2302.02662).

python examples/text_world.py

The policy is a softmax over the summed token log-probs of each legal action, and PPO trains it with a value
head. The learner computes a state once for all of its actions. The test has nouns that training never saw.
"""

import argparse
import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fastrl
from fastrl import ops

ROOMS = ["kitchen", "garden", "cellar"]
SEEN = ["key", "cup", "book", "lamp", "coin", "hat", "rope", "box", "ball", "knife", "map", "ring"]
UNSEEN = ["pen", "shoe", "clock", "bell", "spoon", "drum", "brush", "plate", "bag", "doll", "flag", "fork"]
ACTIONS, HORIZON = 3, 2  # in each state, and in an episode


class House:
    """One room holds the goal among other things. Taking it earns 1, and taking anything ends the episode."""

    def __init__(self, nouns, draws):
        things = draws.sample(nouns, len(ROOMS))
        self.things = dict(zip(draws.sample(ROOMS, len(ROOMS)), things, strict=True))
        self.goal, self.room = draws.choice(things), None
        self.clutter = draws.sample([noun for noun in nouns if noun not in things], ACTIONS - 1)
        self.clutter.insert(draws.randrange(ACTIONS), None)  # the place of the room's own thing

    def observe(self):
        """Returns the text of the state, and the legal actions."""
        if self.room is None:
            view = " ".join(f"The {thing} is in the {room}." for room, thing in self.things.items())
            return f"{view} To get the {self.goal}, I", [f" go to the {room}" for room in self.things]
        here = [thing or self.things[self.room] for thing in self.clutter]
        return f"I see: {', '.join(here)}. I need the {self.goal}, so I", [f" take the {x}" for x in here]

    def step(self, action):
        noun, took = action.split()[-1], self.room is not None
        self.room = self.room or noun
        return float(took and noun == self.goal)


def play(learner, houses, greedy=False):
    """Returns every state's legal actions as episodes, and [houses, HORIZON] tensors of what happened."""
    episodes, steps = [[] for _ in houses], []
    for _ in range(HORIZON):
        states = [house.observe() for house in houses]
        encode, batch = learner.tokenizer.encode, []
        for index, (text, actions) in enumerate(states):
            options = [encode(action, add_special_tokens=False) for action in actions]
            batch += [fastrl.Trajectory.of(encode(text), option, group=index) for option in options]
            episodes[index] += batch[-ACTIONS:]
        sums, values = learner.forward(batch, lambda out: [out.logp.sum(1), out.values[:, 0]])
        logp = sums.view(-1, ACTIONS).log_softmax(1)
        chosen = logp.argmax(1) if greedy else logp.exp().multinomial(1)[:, 0]
        rewards = [house.step(s[1][i]) for house, s, i in zip(houses, states, chosen.tolist(), strict=True)]
        steps.append((chosen, logp[range(len(houses)), chosen], values[::ACTIONS], torch.tensor(rewards)))
    return episodes, *(torch.stack(column, 1) for column in zip(*steps, strict=True))


def loss(out, chosen, old, advantages, returns):
    """PPO on whole actions. A column repeats each state's entry for all of its actions."""
    chosen, old, advantages, returns = (x[::ACTIONS] for x in (chosen, old, advantages, returns))
    logp = out.logp.sum(1).view(-1, ACTIONS).log_softmax(1).gather(1, chosen[:, None])
    policy = ops.ppo_loss(logp, old[:, None], advantages, normalizer=out.total_sets).loss
    return policy + 0.5 * (out.values[::ACTIONS, 0] - returns).square().sum() / out.total_sets


def train(learner, steps, houses, draws):
    curve = []
    for _ in range(steps):
        episodes, chosen, old, values, rewards = play(learner, [House(SEEN, draws) for _ in range(houses)])
        advantages, returns = ops.gae(rewards, values)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        columns = {"chosen": chosen, "old": old, "advantages": advantages, "returns": returns}
        for part in torch.arange(houses).chunk(2):
            batch = [episode for house in part for episode in episodes[house]]
            own = {name: column[part].repeat_interleave(ACTIONS) for name, column in columns.items()}
            learner.forward_backward(batch, loss, together=ACTIONS, **own)
            learner.step()
        curve.append(round(rewards.sum().item() / houses, 3))
    return curve


def success(learner, nouns, count):
    draws = random.Random("test")
    return play(learner, [House(nouns, draws) for _ in range(count)], greedy=True)[-1].sum().item() / count


def run(model, seed, steps=8, houses=16, tests=60, lr=3e-5, dtype="auto"):
    """Trains the model, and a new one of its shape, and returns how often each reaches the goal."""
    torch.manual_seed(seed)
    scores, curves = dict.fromkeys(["untrained", "randomly initialised", "pretrained"]), {}
    for name in ("pretrained", "randomly initialised"):
        if name == "pretrained":
            network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        else:
            network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=torch.float32)
        options = {"learning_rate": lr, "dtype": dtype, "value_head": True, "reference": False}
        learner = fastrl.Learner(network, AutoTokenizer.from_pretrained(model), **options)
        if name == "pretrained":
            scores["untrained"] = success(learner, UNSEEN, tests)
        curves[name] = train(learner, steps, houses, random.Random(seed))
        scores[name] = success(learner, UNSEEN, tests)
    return {"success on unseen nouns": scores, "success by step": curves}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        print(json.dumps({"seed": seed} | run(args.model, seed, dtype=args.dtype)), flush=True)
