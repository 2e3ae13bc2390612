"""A frozen model writes reward functions for a Q-learning agent, as in Eureka (arXiv 2310.12931).

python examples/reward_writer.py

Each round it writes a few, an agent is trained on each, and the best so far is shown to it with the agent's
true success and how often each event occurred. The grammar is fixed, so no code of the model's is ever run.
"""

import argparse
import json
import random
from collections import Counter, defaultdict

import fastrl

MAP = ["...~....K", ".#....~..", "...~.....", "~....#.~.", "..~......", "S...~...D"]
CELLS = {(y, x): cell for y, row in enumerate(MAP) for x, cell in enumerate(row) if cell != "#"}
START, KEY, DOOR = (next(place for place in CELLS if CELLS[place] == name) for name in "SKD")
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
EVENTS = ["won", "died_in_lava", "found_key", "hit_wall", "moved_closer_to_goal", "moved_away_from_goal"]
HEADER = "def compute_reward(step):\n    reward = 0"
TASK = f"""# A car must finish the race. Good events add to the reward, and bad events subtract from it.
{HEADER}
    if step.crashed: reward -= 8
    if step.finished_race: reward += 9
    if step.drove_backwards: reward -= 2
    if step.drove_forwards: reward += 1

# A robot must find the key and reach the door. Good events add to the reward, and bad ones subtract from it.
"""


def move(state, action):
    """Returns the next state, and the events on the way."""
    (y, x), has_key = state
    place = (y + MOVES[action][0], x + MOVES[action][1])
    if place not in CELLS:
        return state, ["hit_wall"]
    goal = DOOR if has_key else KEY
    closer = abs(place[0] - goal[0]) + abs(place[1] - goal[1]) < abs(y - goal[0]) + abs(x - goal[1])
    events = ["moved_closer_to_goal" if closer else "moved_away_from_goal"]
    events += ["died_in_lava"] * (CELLS[place] == "~") + ["won" if has_key else "found_key"] * (place == goal)
    return (place, has_key or place == KEY), events


def train_agent(weights, draws, episodes=200, last=50):
    """Returns how often each event occurs in one of the last episodes of Q-learning. "won" is the success."""
    q, counts = defaultdict(lambda: [draws.random() * 1e-6 for _ in MOVES]), Counter()
    for episode in range(episodes):
        state = (START, False)
        for _ in range(50):
            explores = draws.random() < 0.2 * (1 - episode / (episodes - last))
            action = draws.randrange(len(MOVES)) if explores else q[state].index(max(q[state]))
            after, events = move(state, action)
            done = "won" in events or "died_in_lava" in events
            target = sum(weights.get(event, 0) for event in events) + 0.9 * max(q[after]) * (not done)
            q[state][action] += 0.5 * (target - q[state][action])
            counts.update(events if episode >= episodes - last else ())
            state = after
            if done:
                break
    return {event: counts[event] / last for event in EVENTS}


def write(engine, prompt, count, draws):
    """Returns functions as their text and their weights. The model chooses each term's sign and digit."""

    def choose(options):
        ids = [engine.tokenizer.encode(option, add_special_tokens=False)[-1] for option in options]
        params = fastrl.SamplingParams(max_tokens=1, allowed_token_ids=ids, seed=draws.getrandbits(32))
        groups = engine.generate([prompt + text for text in texts], params)
        return [options[ids.index(completion.token_ids[0])] for (completion,) in groups]

    texts, weights = [HEADER] * count, [{} for _ in range(count)]
    for event in EVENTS:
        texts = [f"{text}\n    if step.{event}: reward" for text in texts]
        signs = choose([" +=", " -="])
        texts = [f"{text}{sign} " for text, sign in zip(texts, signs, strict=True)]
        for index, digit in enumerate(choose("0123456789")):
            texts[index] += digit
            weights[index][event] = int(digit) if signs[index] == " +=" else -int(digit)
    return list(zip(texts, weights, strict=True))


def best_of(candidates, draws):
    """Returns the event counts, text and weights of the function whose agent does best."""
    trained = [(train_agent(weights, draws), text, weights) for text, weights in candidates]
    return max(trained, key=lambda result: (result[0]["won"], result[0]["found_key"]))


def run(engine, seed, rounds=2, candidates=4, agents=10):
    """Returns the success of new agents under each method's best function, so that no luck is kept."""
    draws, prompt, kept = random.Random(seed), TASK, []
    for _ in range(rounds):
        counts, text, weights = best_of(kept + write(engine, prompt, candidates, draws), draws)
        kept, report = [(text, weights)], ", ".join(f"{event} {n:.1f}" for event, n in counts.items())
        prompt = f"{TASK}{text}\n# Events in an episode: {report}\n\n# An improved version:\n"
    drawn = [("", {event: draws.randint(-9, 9) for event in EVENTS}) for _ in range(rounds * candidates)]
    found = {"sparse reward": {"won": 1}, "random search": best_of(drawn, draws)[2], "model": weights}
    success = {
        name: round(sum(train_agent(own, draws)["won"] for _ in range(agents)) / agents, 3)
        for name, own in found.items()
    }
    return {"success": success, "weights": weights}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    args = parser.parse_args()
    writer = fastrl.Engine.from_pretrained(args.model)
    for seed in args.seeds:
        print(json.dumps({"seed": seed} | run(writer, seed)), flush=True)
