"""Preferences within a group, as rewards."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from fastrl.rewards.answers import Answer
from fastrl.rewards.judges.base import Judge, Pair
from fastrl.rewards.judges.labels import Remembering
from fastrl.types import Prompt


def preference_reward(judge: Judge) -> Callable[..., list[float | None]]:
    """A reward function: each completion's mean probability of beating the others of its group.

    Skipped pairs are left out of the mean, and a completion with no comparison has no reward.
    """

    def preference(
        prompts: Sequence[Prompt], completions: Sequence[Answer], groups: Sequence[int], **rest: Any
    ) -> list[float | None]:
        columns = {k: v for k, v in rest.items() if isinstance(v, list) and k != "completion_ids"}
        members = defaultdict(list)
        for index, group in enumerate(groups):
            members[group].append(index)
        duels = [duel for group in members.values() for duel in itertools.combinations(group, 2)]
        pairs = [
            Pair(prompts[i], completions[i], completions[j], {k: v[i] for k, v in columns.items()})
            for i, j in duels
        ]
        wins: list[list[float]] = [[] for _ in completions]
        # With no file of its own, this only spares the judge the batch's repeats and identical answers.
        for (i, j), probability in zip(duels, Remembering(judge).compare(pairs), strict=True):
            if probability is not None:
                wins[i].append(probability)
                wins[j].append(1 - probability)
        return [fmean(values) if values else None for values in wins]

    return preference
