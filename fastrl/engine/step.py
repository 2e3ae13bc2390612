"""A plan as the arrays that kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastrl.engine.requests import Sample
from fastrl.engine.scheduler import Plan


@dataclass(frozen=True)
class Step:
    """As in csrc/cpu/kernels.h: a row for each token to compute, and a draw for each to sample."""

    tokens: Tensor
    positions: Tensor
    sequences: Tensor  # each row's line of the page table
    page_table: Tensor
    draw_rows: Tensor
    settings: Tensor
    seeds: Tensor
    counters: Tensor

    @classmethod
    def of(cls, plan: Plan) -> "Step":
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        table = np.zeros((len(plan.spans), max(len(sample.pages) for sample, _, _ in plan.spans)), np.int32)
        for line, (sample, start, end) in enumerate(plan.spans):
            tokens += sample.tokens[start:end]
            positions += range(start, end)
            sequences += [line] * (end - start)
            table[line, : len(sample.pages)] = sample.pages
        by_row = torch.from_numpy(np.array([tokens, positions, sequences], np.int32))
        draw_rows = torch.from_numpy(np.array([row for _, row in plan.draws], np.int32))
        draws = draw_inputs([sample for sample, _ in plan.draws])
        return cls(by_row[0], by_row[1], by_row[2], torch.from_numpy(table), draw_rows, *draws)


def draw_inputs(samples: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    """The settings, seeds and counters that the sampling kernel takes."""
    settings = np.array([sample.settings for sample in samples], np.float32).reshape(-1, 4)
    seeds = np.array([sample.seed for sample in samples], np.int64)
    counters = np.array([len(sample.tokens) for sample in samples], np.int64)
    return torch.from_numpy(settings), torch.from_numpy(seeds), torch.from_numpy(counters)
