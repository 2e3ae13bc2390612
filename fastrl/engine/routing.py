"""Which experts each cached token used. It is kept by page, so that a shared prefix has its record too."""

import numpy as np

from fastrl.engine.pages import pages_for
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Sample
from fastrl.engine.step import Step
from fastrl.models.spec import DecoderSpec, Experts
from fastrl.reference.paged import PAGE_SIZE


def routing_shape(spec: DecoderSpec) -> tuple[int, int]:
    """How many layers have experts, and how many each chooses."""
    chosen = [layer.feed_forward.top_k for layer in spec.layers if isinstance(layer.feed_forward, Experts)]
    return len(chosen), max(chosen, default=0)


class Routing:
    def __init__(self, pages: int, shape: tuple[int, int]) -> None:
        self._pages = np.empty((pages, PAGE_SIZE, *shape), np.int16)

    def record(self, plan: Plan, step: Step, experts: np.ndarray) -> None:
        """Steps are recorded in order, each when it is read."""
        for source, copy in plan.copies:
            self._pages[copy] = self._pages[source]
        self._pages.reshape(-1, *experts.shape[1:])[step.slots()] = experts
        self._draws, self._step = plan.draws, step

    def of(self, sample: Sample) -> np.ndarray:
        """For one that the last step drew for. Its own pages may have moved on, with the step ahead."""
        step, tokens = self._step, sample.length - 1
        first = step.sequences[step.draw_rows[self._draws.index(sample)]]
        pages = step.pages[first : first + pages_for(tokens)]
        return self._pages[pages].reshape(-1, *self._pages.shape[2:])[:tokens]
