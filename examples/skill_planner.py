"""A frozen model plans over skills that were learnt by RL, as in SayCan (arXiv 2204.01691).

python examples/skill_planner.py

The model says which skill would be of use, and each skill's value says whether it can succeed from here. The
planner takes the highest product. Two of the house's three rooms are locked, which the model is not told.
"""

import argparse
import functools
import json
import math
import random
from collections import defaultdict

import fastrl

NEEDS = {
    "drink": (["water", "juice", "tea"], ["I am thirsty.", "Bring me a drink.", "My mouth is dry."]),
    "food": (["sandwich", "apple", "cake"], ["I am hungry.", "Bring me a snack.", "I missed lunch."]),
    "cleaning": (["sponge", "towel", "mop"], ["I spilled my soup.", "The floor is wet.", "Help me clean."]),
    "reading": (["book", "newspaper", "magazine"], ["I want to read.", "I love stories.", "Any news?"]),
}
# Row 0 is a hall, and each room is a column below it. A room has one thing for each need.
PLACES = {
    thing: (2 + row, 2 * room)
    for row, (own, _) in enumerate(NEEDS.values())
    for room, thing in enumerate(own)
}
CELLS = [(0, x) for x in range(5)] + [(y, x) for y in range(1, 6) for x in (0, 2, 4)]
PERSON, MOVES = (0, 1), [(0, 1), (1, 0), (0, -1), (-1, 0)]
SKILLS = {f"find the {thing}": place for thing, place in PLACES.items()} | {"bring it to you": PERSON}
PROMPT = (
    "Human: I am cold.\nRobot: 1. find the blanket 2. bring it to you\n"
    "Human: I need to write this down.\nRobot: 1. find the pen 2. bring it to you\n"
    "Human: {}\nRobot:"
)


def act(skill, state, action):
    """Returns the next state, and whether the skill has succeeded. A robot's one hand holds one thing."""
    (y, x), open_room, holding = state
    place = (y + MOVES[action][0], x + MOVES[action][1])
    place = place if place in CELLS and (place[0] != 1 or place[1] == 2 * open_room) else (y, x)
    return (place, open_room, holding), place == SKILLS[skill] and holding == (place == PERSON)


def learn(skill, draws, steps=20_000):
    """Q-learning from random moves. With a reward of 1 and little discount, a value is near 1 or 0."""
    q = defaultdict(lambda: [0.0] * len(MOVES))
    for step in range(steps):
        if step % 10 == 0:
            state = (draws.choice(CELLS), draws.randrange(3), draws.random() < 0.5)
        after, done = act(skill, state, action := draws.randrange(len(MOVES)))
        q[state][action] += 0.5 * ((1 if done else 0.99 * max(q[after])) - q[state][action])
        state = after
    return q


def execute(skill, q, state):
    for _ in range(15):
        state, done = act(skill, state, q[state].index(max(q[state])))
        if done:
            return (*state[:2], not state[2]), True
    return state, False


def language(engine):
    """Returns a function that gives each skill's probability, after an instruction and the steps so far."""

    @functools.cache
    def say(instruction, steps):
        done = "".join(f" {number}. {step}" for number, step in enumerate(steps, 1))
        prompt = f"{PROMPT.format(instruction)}{done} {len(steps) + 1}."
        scored = engine.score([prompt] * len(SKILLS), [f" {skill}" for skill in SKILLS])
        return {skill: math.exp(sum(c.logprobs)) for skill, c in zip(SKILLS, scored, strict=True)}

    return say


def follow(instruction, state, say, tables, draws, use_values=True, attempts=3):
    """Returns the thing that the robot brings, if any. A skill that has failed is not tried again."""
    steps, left = (), draws.sample([*SKILLS], len(SKILLS))  # the order breaks ties
    for _ in range(attempts):
        useful = say(instruction, steps) if say else dict.fromkeys(SKILLS, 1)
        possible = {skill: max(tables[skill][state]) if use_values else 1 for skill in left}
        left.remove(skill := max(left, key=lambda skill: useful[skill] * possible[skill]))
        state, succeeded = execute(skill, tables[skill], state)
        if succeeded and SKILLS[skill] == PERSON:
            return steps[0].split()[-1]
        steps += (skill,) * succeeded
    return None


def run(say, seed):
    """Learns the skills, and returns each planner's success over every instruction and open room."""
    draws = random.Random(seed)
    tables = {skill: learn(skill, draws) for skill in SKILLS}
    tasks = [
        (instruction, ((0, draws.randrange(5)), room, False), things)
        for things, instructions in NEEDS.values()
        for instruction in instructions
        for room in range(3)
    ]
    planners = {"values alone": (None, True), "model alone": (say, False), "both": (say, True)}
    success = {
        name: sum(follow(text, state, model, tables, draws, values) in good for text, state, good in tasks)
        for name, (model, values) in planners.items()
    }
    return {"success": {name: count / len(tasks) for name, count in success.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    scorer = language(fastrl.Engine.from_pretrained(args.model))
    for seed in args.seeds:
        print(json.dumps({"seed": seed} | run(scorer, seed)), flush=True)
