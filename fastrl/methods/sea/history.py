"""The pairs that the judge has decided, for the ensemble and for replay."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.types import Trajectory, Turn

CAPACITY = 50_000


class Duel(NamedTuple):
    chosen: Trajectory
    rejected: Trajectory
    features: Tensor  # [2, inputs]; no inputs without an ensemble
    by_judge: bool = True


class History:
    def __init__(self) -> None:
        self.duels: list[Duel] = []

    def extended(self, duels: Sequence[Duel]) -> "History":
        result = History()
        new = [Duel(_bare(d.chosen), _bare(d.rejected), d.features) for d in duels if d.by_judge]
        result.duels = (self.duels + new)[-CAPACITY:]
        return result

    def sample(self, count: int, draws: random.Random) -> list[Duel]:
        return draws.sample(self.duels, min(count, len(self.duels)))

    def tensors(self) -> dict[str, Tensor]:
        if not self.duels:
            return {}
        answers = [answer for duel in self.duels for answer in duel[:2]]
        return {
            "history/tokens": torch.tensor([i for a in answers for i in a.token_ids], dtype=torch.int32),
            "history/turns": torch.tensor([[a.turns[0].start, a.turns[0].end] for a in answers]),
            "history/features": torch.stack([duel.features for duel in self.duels]),
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if "history/turns" in tensors:
            starts, ends = tensors["history/turns"].T.tolist()
            tokens = tensors["history/tokens"].split(ends)
            answers = [_answer(ids.tolist(), start) for ids, start in zip(tokens, starts, strict=True)]
            self.duels = list(map(Duel, answers[::2], answers[1::2], tensors["history/features"]))


def _bare(answer: Trajectory) -> Trajectory:
    return _answer(answer.token_ids, answer.turns[0].start)


def _answer(token_ids: list[int], start: int) -> Trajectory:
    return Trajectory(token_ids, [Turn(start, len(token_ids), None)], [], group=0)
