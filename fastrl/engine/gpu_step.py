"""A plan in the one buffer that GPU kernels read, padded to one of a few shapes so that graphs can replay."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.engine.cache import Sizes
from fastrl.engine.pages import round_up
from fastrl.engine.plan import Plan
from fastrl.engine.step import Step
from fastrl.reference.paged import MAX_GROUP_ROWS, MAX_TILE_ROWS, PAGE_SIZE


class Shape(NamedTuple):
    """All that a graph depends on."""

    rows: int
    draws: int  # no fewer than the decoding rows, which come first
    tiles: int  # of the other rows

    @property
    def runs(self) -> int:
        """The most sequences in the step. One may be in mid-prompt, and so have no draw."""
        return self.draws + bool(self.tiles)

    @classmethod
    def of(cls, rows: int, draws: int, prefill: bool) -> "Shape":
        """Padding a product is nearly free while it is bound by the weights, and a graph is not."""
        if not prefill:
            padded = max(
                8, round_up(rows, 1 << (rows - 1).bit_length() if rows <= 32 else max(32, _spacing(rows, 4)))
            )
            return cls(padded, padded, 0)
        draws = max(64, round_up(draws, _spacing(draws, 1)))
        rows = max(draws, round_up(rows, max(128, _spacing(rows, 4))))
        return cls(rows, draws, rows // MAX_TILE_ROWS + draws + 1)


def _spacing(size: int, steps: int) -> int:
    """The spacing that gives this many sizes from one power of two to the next."""
    return max(1, (1 << (size - 1).bit_length()) // (2 * steps))


class StepBuffer:
    """`Step`, and what `fastrl.reference.paged` needs besides, as views of one block of memory."""

    def __init__(
        self, largest: Shape, sizes: Sizes, width: int, device: torch.device, pinned: bool = False
    ) -> None:
        rows, draws, tiles = largest
        sliding, recurrent = bool(sizes.window_pages), bool(sizes.states)
        shapes = {
            **dict.fromkeys(("tokens", "positions", "sequences", "slots"), (rows,)),
            **dict.fromkeys(("decode_positions", "shared_pages", "draw_rows"), (draws,)),
            **dict.fromkeys(("groups", "copies", "seeds", "counters"), (draws, 2)),
            "settings": (draws, 4),
            "tiles": (tiles, 2),
            **dict.fromkeys(("window_sequences", "window_slots"), (rows * sliding,)),
            "window_copies": (draws * sliding, 2),
            "runs": ((draws + 1) * recurrent, 5),
            "pages": (((draws + 1) * (1 + sliding) + 1) * width,),  # last, so that only those in use are sent
        }
        counts = [torch.Size(shape).numel() for shape in shapes.values()]
        *starts, total = itertools.accumulate((round_up(count, 4) for count in counts), initial=0)
        self.words = torch.zeros(total, dtype=torch.int32, device=device, pin_memory=pinned)
        self.fields: dict[str, Tensor] = {
            name: self.words[start : start + count].view(shape)
            for (name, shape), start, count in zip(shapes.items(), starts, counts, strict=True)
        }
        self.fields["settings"] = self.fields["settings"].view(torch.float32)
        self.fields |= {name: self.fields[name].view(torch.int64)[:, 0] for name in ("seeds", "counters")}
        self._header = starts[-1]
        self._arrays = {name: x.numpy() for name, x in self.fields.items() if x.is_cpu}

    def write(self, plan: Plan, step: Step) -> tuple[Shape, int]:
        """Fills a buffer on the host. Returns the step's shape, and how many words must be sent."""
        decoding, positions = len(plan.decoding), step.positions
        shape = Shape.of(plan.rows, len(step.draw_rows), bool(plan.spans))
        shared_pages, groups = _find_groups(step, decoding)

        def put(
            name: str, values: "np.ndarray | list[tuple[int, int]]", length: int, padding: int = 0
        ) -> None:
            array, count = self._arrays[name], len(values)
            if count:
                array[:count] = values
            if count < length:
                array[count:length] = padding

        put("tokens", step.tokens, shape.rows)
        put("sequences", step.sequences, shape.rows)
        put("positions", positions, shape.rows, -1)
        put("slots", step.slots(), shape.rows, -1)
        put("decode_positions", positions[:decoding], shape.draws, -1)
        put("shared_pages", shared_pages, shape.draws)
        put("groups", groups, shape.draws // 2)
        put("tiles", _tiles(plan), shape.tiles)
        put("copies", plan.copies, 0)
        put("pages", step.pages, 0)
        if step.window_offset:
            put("window_sequences", step.sequences + step.window_offset, shape.rows)
            put("window_slots", step.slots(step.window_offset), shape.rows, -1)
            put("window_copies", plan.window_copies, 0)
        if step.runs is not None:
            put("runs", step.runs, shape.runs)
        for name in ("draw_rows", "settings", "seeds", "counters"):
            put(name, getattr(step, name), shape.draws)
        return shape, self._header + len(step.pages)


class Results:
    """A step's draws and its routing, in one block of memory so that one copy reads them."""

    def __init__(
        self, largest: Shape, routing: tuple[int, int], device: torch.device, pinned: bool = False
    ) -> None:
        draws, self._row_words = largest.draws, routing[0] * routing[1]
        counts = (2 * draws, draws, largest.rows * self._row_words)
        self.words = torch.zeros(sum(counts), dtype=torch.int32, device=device, pin_memory=pinned)
        tokens, logp, chosen = self.words.split(counts)
        self.tokens, self.logp = tokens.view(torch.int64), logp.view(torch.float32)
        self.routing = chosen.view(largest.rows, *routing)

    def used(self, rows: int) -> Tensor:
        return self.words[: 3 * len(self.logp) + rows * self._row_words]


def _tiles(plan: Plan) -> list[tuple[int, int]]:
    """The last come first, as they have the most keys to read."""
    bounds = itertools.accumulate((rows for _, rows in plan.spans), initial=len(plan.decoding))
    return [
        (first, min(MAX_TILE_ROWS, end - first))
        for start, end in itertools.pairwise(bounds)
        for first in range(start, end, MAX_TILE_ROWS)
    ][::-1]


def _find_groups(step: Step, rows: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Runs of decoding rows with full leading pages in common. One ends where the next would share fewer."""
    shared_pages, groups = np.zeros(rows, np.int32), list[tuple[int, int]]()
    firsts = step.pages[step.sequences[:rows]]
    if not (firsts[1:] == firsts[:-1]).any():
        return shared_pages, groups
    width = step.width + 1  # one more, so that two lines always differ somewhere
    lines = np.ndarray((len(step.pages) - step.width, width), np.int32, step.pages, strides=(4, 4))
    table = lines[step.sequences[:rows]]
    differs = table[1:] != table[:-1]
    if step.window_offset:
        table = lines[step.sequences[:rows] + step.window_offset]
        differs |= table[1:] != table[:-1]
    differs[:, -1] = True
    full = (step.positions[:rows] + 1) // PAGE_SIZE
    common = np.minimum(np.minimum(full[1:], full[:-1]), differs.argmax(1))  # of each row with the next

    first = shared = 0
    for row, pages in enumerate([*common.tolist(), 0], start=1):
        if pages and pages >= shared and row - first < MAX_GROUP_ROWS:
            shared = shared or pages
            continue
        if shared:
            shared_pages[first:row] = shared
            groups.append((first, row - first))
        first, shared = row, 0
    return shared_pages, groups
