"""Which two of a prompt's candidates should meet. `rewards` is [heads, candidates], with two or more."""

import random

from torch import Tensor


def best_arm(rewards: Tensor, draws: random.Random) -> tuple[int, int]:
    """Picks one head's favourite, and the rival about whose margin to it the heads disagree most."""
    first = int(rewards[draws.randrange(len(rewards))].argmax())
    variances = (rewards[:, first, None] - rewards).var(0)
    variances[first] = -1
    return first, int(variances.argmax())


def explore_exploit(rewards: Tensor, draws: random.Random) -> tuple[int, int]:
    """Picks the favourites of two heads, so both are worth serving. If all heads agree, any rival will do."""
    first, *others = draws.sample(rewards.argmax(1).tolist(), len(rewards))
    if rivals := [favourite for favourite in others if favourite != first]:
        return first, rivals[0]
    return first, draws.choice([index for index in range(rewards.shape[1]) if index != first])


def imagined(rewards: Tensor, draws: random.Random) -> tuple[int, int]:
    """Stands in for the judge: one head's best answer wins, and its worst loses."""
    ranked = rewards[draws.randrange(len(rewards))].argsort(descending=True, stable=True)
    return int(ranked[0]), int(ranked[-1])


THOMPSON = {"best_arm": best_arm, "explore_exploit": explore_exploit}
