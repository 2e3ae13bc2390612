from fastrl.types import Trajectory, Turn


def episode(*parts, group=0):
    """From lists of ids: the prompt, an action, an observation, an action and so on."""
    tokens, turns = [], []
    for index, part in enumerate(parts):
        if index % 2:
            turns.append(Turn(len(tokens), len(tokens) + len(part), 0.0))
        tokens += part
    return Trajectory(tokens, turns, [0.0] * sum(map(len, parts[1::2])), group)
