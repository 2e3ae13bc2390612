"""Finds the rows of each step their slots among a learner's kept activations."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fastrl.engine.plan import Plan
from fastrl.engine.requests import Sample
from fastrl.engine.step import Step
from fastrl.models.kept import ABSENT, KeptActivations


class Keeper:
    def __init__(self, kept: KeptActivations) -> None:
        self.kept = kept
        self._tips: dict[tuple[Sample, int], int] = {}  # the slot that comes before a sample's next position

    def clear(self) -> None:
        self.kept.clear()
        self._tips = {}

    @contextlib.contextmanager
    def step(self, plan: Plan, step: Step, logits: Tensor) -> Iterator[Tensor | None]:
        """Gives the slot that each row is to fill, or -1. Afterwards it keeps the logits of the draws."""
        try:
            slots, new = self._slots(plan)
            yield torch.tensor(new, dtype=torch.int32, device="cpu") if max(new) != ABSENT else None
            for draw, row in enumerate(step.draw_rows.tolist()):
                if (place := self.kept.add_logits(slots[row])) != ABSENT:
                    self.kept.logits[place] = logits[draw]
        except BaseException:  # some slots may not have been filled
            self.clear()
            raise

    def _slots(self, plan: Plan) -> tuple[list[int], list[int]]:
        kept, tips, slots, new = self.kept, {}, list[int](), []
        for sample, rows in [*((sample, 1) for sample in plan.decoding), *plan.spans]:
            first = plan.positions[len(slots)]
            if (slot := self._tips.get((sample, first))) is None:
                slot = kept.find(sample.tokens[:first])
            for token in plan.tokens[len(slots) : len(slots) + rows]:
                known = kept.find((token,), slot)
                slot = kept.add(token, slot) if known == ABSENT else known
                slots.append(slot)
                new.append(slot if known == ABSENT else ABSENT)
            tips[sample, first + rows] = slot
        self._tips = tips
        return slots, new
