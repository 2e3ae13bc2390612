"""How well a policy does on some problems."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fastrl.types import Trajectory


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def summarise(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """An episode is correct if its reward is at least 1. Those that could not be scored are left out."""
    scored = [(t, reward) for t in trajectories if (reward := t.reward) is not None]
    if not scored:
        raise ValueError("no completion could be scored: the reward functions returned None for all of them")
    groups = defaultdict(list)
    for trajectory, reward in scored:
        groups[trajectory.group].append(reward >= 1)
    result = {
        "problems": len(groups),
        "accuracy": fmean(reward >= 1 for _, reward in scored),
        "score": fmean(min(1.0, max(0.0, reward)) for _, reward in scored),
        "reward": fmean(reward for _, reward in scored),
    }
    samples = min(map(len, groups.values()))
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        result[f"pass@{k}"] = fmean(pass_at_k(len(group), sum(group), k) for group in groups.values())
    lengths = {
        "length": [len(t.logprobs) for t in trajectories],
        "length_correct": [len(t.logprobs) for t, reward in scored if reward >= 1],
        "length_wrong": [len(t.logprobs) for t, reward in scored if reward < 1],
    }
    result |= {name: fmean(values) for name, values in lengths.items() if values}
    result["length_max"] = max(lengths["length"])
    result["truncated"] = fmean(not t.terminated for t in trajectories)
    return result
