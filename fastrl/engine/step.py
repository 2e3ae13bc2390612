"""A plan as the arrays that kernels read."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.engine.cache import Sizes
from fastrl.engine.draws import sampling_inputs
from fastrl.engine.plan import Plan
from fastrl.reference.paged import PAGE_SIZE


class Step(NamedTuple):
    """As in csrc/cpu/decoder.h: a row for each token to compute, and a draw for each to sample."""

    tokens: np.ndarray
    positions: np.ndarray
    sequences: np.ndarray  # where in `pages` those of each row's sample begin
    pages: np.ndarray  # of all samples, end to end, then their window pages likewise, then `width` of padding
    window_offset: int  # where those window pages begin
    width: int  # the most pages that a sample has
    runs: np.ndarray | None  # for recurrent layers, as in fastrl.reference.decoding
    draw_rows: np.ndarray
    settings: np.ndarray
    seeds: np.ndarray
    counters: np.ndarray

    @classmethod
    def of(cls, plan: Plan, sizes: Sizes) -> "Step":
        decoding = len(plan.decoding)
        samples = plan.decoding + [sample for sample, _ in plan.spans]
        tables: list[Any] = [sample.pages for sample in samples]
        widths = np.fromiter(map(len, tables), np.int32, len(tables))
        width = int(widths.max())
        if sizes.window_pages:
            tables += [sample.window_pages for sample in samples]
            if plan.spans:  # only the last can be in mid-prompt, and so lack some
                tables.append(bytes(4 * (len(samples[-1].pages) - len(samples[-1].window_pages))))
        pages = np.frombuffer(bytearray().join([*tables, bytes(4 * width)]), np.int32)
        sequences = widths.cumsum(dtype=np.int32) - widths
        draw_rows = np.arange(decoding + len(plan.span_draws), dtype=np.int32)
        offset = int(sequences[-1] + widths[-1]) if sizes.window_pages else 0
        if plan.spans:
            sequences = sequences.repeat([1] * decoding + [rows for _, rows in plan.spans])
            draw_rows[decoding:] = [row for _, row in plan.span_draws]
        tokens, positions = np.array(plan.tokens, np.int32), np.array(plan.positions, np.int32)
        counters = positions[draw_rows].astype(np.int64) + 1
        runs, sampling = _runs(plan) if sizes.states else None, sampling_inputs(plan.draws)
        return cls(tokens, positions, sequences, pages, offset, width, runs, draw_rows, *sampling, counters)

    def slots(self, offset: int = 0) -> np.ndarray:
        """Where each row's keys and values go: page * PAGE_SIZE + its place in that page."""
        pages = self.pages[offset:][self.sequences + self.positions // PAGE_SIZE]
        return pages * PAGE_SIZE + self.positions % PAGE_SIZE


def _runs(plan: Plan) -> np.ndarray:
    decoding = len(plan.decoding)
    runs = np.zeros((decoding + len(plan.spans), 5), np.int32)
    runs[:decoding, 1], runs[:decoding, 2] = 1, [sample.state for sample in plan.decoding]
    for index, (sample, rows) in enumerate(plan.spans, decoding):
        runs[index, 1:] = rows, sample.state, *plan.snapshots.get(sample, (0, 0))
    runs[1:, 0] = runs[:-1, 1].cumsum()
    return runs


def page_table(pages: Tensor, width: int) -> Tensor:
    """A table whose line s is pages[s : s + width]. Its lines overlap, so none needs padding."""
    return torch.as_strided(pages, (len(pages) - width + 1, width), (1, 1))
