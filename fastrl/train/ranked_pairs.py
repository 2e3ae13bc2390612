"""The loss of `dpo`, in which an answer of a ranking is computed once, however many pairs it is in."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrl.learner import Learner, losses
from fastrl.learner.losses.preferences import over_pairs
from fastrl.models.packing import tree_size
from fastrl.train.parts import Batch, Loss, Metrics, Minimize
from fastrl.types import Trajectory


@dataclass
class RankedPairs(Loss):
    """The batch lists pairs. Those of one ranking have a group, and their answers, in common.

    A ranking that fits in a micro-batch is compared there. With a larger one, a first pass scores the
    answers, and a second gives each the loss's slope.
    """

    learner: Learner
    options: dict[str, Any]  # of the pairwise loss

    def update(self, batch: Batch, learning_rate: float) -> Metrics:
        if not (answers := self._too_many(batch)):
            return self._direct.update(batch, learning_rate)
        metrics, slopes = self._compare(batch, answers)
        passed = self.learner.forward_backward(
            answers, lambda out, slopes: (out.logp.sum(1) * slopes).sum(), slopes=slopes
        )
        return passed | metrics | self.learner.step(learning_rate)

    def measure(self, batch: Batch) -> Metrics:
        """Returns the same figures, with no gradient."""
        answers = self._too_many(batch)
        return self._compare(batch, answers)[0] if answers else self._direct.measure(batch)

    @property
    def _direct(self) -> Minimize:
        return Minimize(self.learner, functools.partial(losses.pairwise_loss, **self.options))

    def _too_many(self, batch: Batch) -> list[Trajectory]:
        """Returns the distinct answers, if those of some ranking exceed a micro-batch."""
        answers = [*{id(answer): answer for answer in batch.episodes}.values()]
        rankings = (list(ranking) for _, ranking in itertools.groupby(answers, lambda answer: answer.group))
        # Ranks may have shrunk their plans differently, and must all take the same way.
        budget = min(self.learner.ranks.gather(self.learner.plan.micro_batch_tokens))
        return answers if any(len(own) > 2 and tree_size(own) > budget for own in rankings) else []

    @torch.enable_grad()
    def _compare(self, batch: Batch, answers: list[Trajectory]) -> tuple[Metrics, Tensor]:
        """Returns the loss with its metrics, and its slope in each answer's log-probability."""
        policy, reference = (self.learner.logprobs(answers, reference=flag) for flag in (False, True))
        ratios = (policy - reference).sum(1).requires_grad_()
        places = {id(answer): place for place, answer in enumerate(answers)}
        paired = ratios.index_select(0, torch.tensor([places[id(answer)] for answer in batch.episodes]))
        lengths = torch.tensor([len(answer.actions) for answer in batch.episodes])
        loss, metrics = over_pairs(paired, lengths, len(paired) / 2, **self.options)
        figures = {name: value.item() for name, value in {"loss": loss, **metrics}.items()}
        return figures, torch.autograd.grad(loss, ratios)[0]
