"""The judge as a run sees it: it remembers its labels, and counts what they cost."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrl.rewards.answers import Answer, same
from fastrl.rewards.judges.base import Judge, Pair
from fastrl.rewards.judges.labels import LabelStore, Remembering, _identity
from fastrl.types import Problem, Trajectory


class Tally:
    """Counts the different pairs that need a label, whether it was asked for now or is found in the file.

    So the count is what a run would cost alone, and a step that is taken again adds nothing to it.
    """

    def __init__(self, oracle: "Oracle") -> None:
        self._oracle, self.source = oracle, oracle.judge.source
        self._seen: set[int] = set()

    @property
    def queries(self) -> int:
        return len(self._seen)

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        labels = self._oracle.remembering.compare(pairs) if pairs else []
        keys = (_identity(pair)[0] for pair in pairs if not same(pair.a, pair.b))
        self._seen |= {int.from_bytes(key[:7]) for key in keys}
        return labels

    def tensor(self) -> Tensor:
        return torch.tensor(sorted(self._seen), dtype=torch.int64)

    def restore(self, tensor: Tensor) -> None:
        self._seen = set(tensor.tolist())


class Oracle:
    def __init__(self, judge: Judge, labels: LabelStore | Path) -> None:
        self.judge, self._labels = judge, labels
        self.training, self.evaluation = Tally(self), Tally(self)

    @functools.cached_property
    def remembering(self) -> Remembering:
        """Made on first use, so that a run which never began leaves no file."""
        return Remembering(self.judge, self._labels)


def pair_of(problem: Problem, trajectory: Trajectory, other: Answer) -> Pair:
    info: Any = trajectory.info
    return Pair(info["prompt"], info["completion"], other, problem.columns)
