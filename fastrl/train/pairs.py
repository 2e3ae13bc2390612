"""Learning from pairs of answers with no reward model: DPO, IPO and SLiC."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastrl.algorithms.preference_losses import check_direct_loss, direct_loss, wins
from fastrl.models.loading import Model
from fastrl.models.packing import pack
from fastrl.train.updater import Metrics, Spare, Updater
from fastrl.types import PackedBatch, Trajectory

if TYPE_CHECKING:
    from fastrl.train.settings.base import RunSettings

Pair = tuple[Trajectory, Trajectory]  # chosen, rejected
FIGURES = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")


def pack_whole(learner: Updater, sets: Sequence[Sequence[Trajectory]]) -> Iterator[tuple[slice, PackedBatch]]:
    """Micro-batches that never split a set, not even one over the budget, each with which sets it holds.

    The lines of a batch's `layout` are in the order in which the answers were given.
    """
    budget = learner.config.micro_batch_tokens or (1024 if learner.device.type == "cpu" else 8192)
    first = used = 0
    for index, answers in enumerate(sets):
        if not all(answer.actions for answer in answers):
            raise ValueError(f"comparison {index} has an answer with no tokens")
        size = len(_together([answers], "cpu").tokens)
        if used and used + size > budget:
            yield slice(first, index), _together(sets[first:index], learner.device)
            first, used = index, 0
        used += size
    if used:
        yield slice(first, len(sets)), _together(sets[first:], learner.device)


def _together(sets: Sequence[Sequence[Trajectory]], device: torch.device | str) -> PackedBatch:
    answers = [dataclasses.replace(answer, group=0) for answers in sets for answer in answers]
    (batch,) = pack(answers, sys.maxsize, device)
    order = sorted(range(len(answers)), key=batch.members.__getitem__)
    return dataclasses.replace(batch, layout=batch.layout[order], members=sorted(batch.members))


class PairLearner(Updater):
    """The reference is the model as it is given. Figures are means over the pairs."""

    def __init__(
        self,
        model: Model,
        config: "RunSettings",
        autocast: bool = False,
        *,
        loss: str = "dpo",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
    ) -> None:
        check_direct_loss(loss, beta, label_smoothing)
        super().__init__(model, config, autocast, keep_reference=True)
        self.loss, self.beta, self.label_smoothing = loss, beta, label_smoothing

    def update(self, pairs: Sequence[Pair], spare: Spare = list) -> Metrics:
        return self.descend(lambda: self.accumulate(pairs), spare)

    @torch.no_grad()
    def evaluate(self, pairs: Sequence[Pair]) -> Metrics:
        figures = self.accumulate(pairs)
        return {name: figures[name] for name in FIGURES}

    def accumulate(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """Adds the gradient of the mean loss, unless gradients are off."""
        if not pairs:
            raise ValueError("there are no pairs")
        totals, tokens = torch.zeros(len(FIGURES), dtype=torch.float64), 0
        for _, batch in pack_whole(self, pairs):
            figures = self._figures(batch).sum(1)
            if figures.requires_grad:
                (figures[0] / len(pairs)).backward()
            totals += figures.detach().cpu()
            tokens += len(batch.tokens)
        means = (totals / len(pairs)).tolist()
        return {**dict(zip(FIGURES, means, strict=True)), "trained_tokens": tokens}

    def _figures(self, batch: PackedBatch) -> Tensor:
        """[FIGURES, pairs]"""
        with torch.no_grad():
            reference = self.forward(batch, reference=True)[0]
        log_ratios = (self.forward(batch)[0] - reference).sum(1).view(-1, 2)
        lengths = (batch.layout >= 0).sum(1).view(-1, 2)
        losses = direct_loss(self.loss, log_ratios, lengths, self.beta, self.label_smoothing)
        chosen, rejected = (self.beta * log_ratios.detach()).unbind(1)
        return torch.stack([losses, wins(chosen - rejected), chosen - rejected, chosen, rejected])
