"""A plan as the arrays that GPU kernels read, padded to one of a few sizes so that graphs can be replayed."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.engine.scheduler import Plan
from fastrl.engine.step import Step
from fastrl.reference.paged import MAX_GROUP_ROWS, PAGE_SIZE


def bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


class GpuStep(NamedTuple):
    """`Step`, and what `fastrl.reference.paged` needs besides."""

    tokens: Tensor
    positions: Tensor
    sequences: Tensor
    slots: Tensor
    shared_pages: Tensor
    groups: Tensor
    page_table: Tensor
    draw_rows: Tensor
    settings: Tensor
    seeds: Tensor
    counters: Tensor

    @classmethod
    def of(cls, plan: Plan, padded_rows: int = 0) -> "GpuStep":
        step = {name: tensor.numpy() for name, tensor in vars(Step.of(plan)).items()}
        table, sequences, positions = step["page_table"], step["sequences"], step["positions"]
        step["slots"] = table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        step["shared_pages"], step["groups"] = _find_groups(table, sequences, positions)
        if padded_rows:
            lengths = {"groups": padded_rows // 2}
            for name, array in step.items():
                shape = (lengths.get(name, padded_rows), *array.shape[1:])
                if name == "page_table":
                    shape = (padded_rows, max(32, 1 << (table.shape[1] - 1).bit_length()))
                step[name] = np.full(shape, -1 if name in ("positions", "slots") else 0, array.dtype)
                step[name][tuple(map(slice, array.shape))] = array
        return cls(**{name: torch.from_numpy(array) for name, array in step.items()})

    def to(self, device: torch.device) -> "GpuStep":
        return GpuStep(*(tensor.to(device, non_blocking=True) for tensor in self))


def _find_groups(
    table: np.ndarray, sequences: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Runs of rows with full leading pages in common. One ends where the next row would share fewer."""
    full = (positions + 1) // PAGE_SIZE
    alike = np.logical_and.accumulate(table[1:] == table[:-1], axis=1).sum(1)  # of each line with the next
    common = np.minimum(full[1:], full[:-1])  # of each row with the next
    crossing = sequences[1:] != sequences[:-1]
    common[crossing] = np.minimum(common[crossing], alike)

    shared_pages, groups, first, shared = np.zeros_like(positions), [], 0, 0
    for row, pages in enumerate([*common.tolist(), 0], start=1):
        if pages > 0 and pages >= shared and row - first < MAX_GROUP_ROWS:
            shared = shared or pages
            continue
        if shared:
            shared_pages[first:row] = shared
            groups.append((first, row - first))
        first, shared = row, 0
    return shared_pages, np.array(groups, np.int32).reshape(-1, 2)
