"""A packed forest as a recurrent layer walks it. Not public."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

CHUNK = 32  # the most rows that the kernels take at once


@dataclass(frozen=True)
class Paths:
    """All int32. A segment is a run of rows with no fork in it, and is cut into chunks."""

    ancestors: Tensor  # [T, width]: the rows that a convolution reads, the row itself last; -1 before a root
    forks: Tensor  # the rows that have an ancestor there which is not just before them
    chunks: Tensor  # [N, 4]: first row, length, the chunk that it goes on from or -1, and forks above it
    roots: Tensor  # [trees + 1]: the first chunk of each tree, and then N

    @classmethod
    def of(cls, subtree_end: Tensor, width: int) -> "Paths":
        ends = subtree_end.cpu().numpy()
        starts = np.flatnonzero(np.diff(ends, prepend=-1)).tolist()
        parents = np.append(np.arange(len(ends)) - 1, -1)  # the last entry is the parent of -1
        chunks: list[tuple[int, int, int, int]] = []
        above: list[tuple[int, int]] = []  # the last row and the last chunk of each segment on the path
        for start, stop in zip(starts, [*starts[1:], len(ends)], strict=True):
            while above and ends[above[-1][0]] <= start:
                above.pop()
            parents[start], parent = above[-1] if above else (-1, -1)
            for first in range(start, stop, CHUNK):
                chunks.append((first, min(CHUNK, stop - first), parent, len(above)))
                parent = len(chunks) - 1
            above.append((stop - 1, parent))
        taps = [np.arange(len(ends))]
        for _ in range(width - 1):
            taps.insert(0, parents[taps[0]])
        ancestors = np.stack(taps, 1)
        apart = (ancestors >= 0) & (ancestors != taps[-1][:, None] + np.arange(1 - width, 1))
        roots = [*(i for i, chunk in enumerate(chunks) if chunk[2] < 0), len(chunks)]
        arrays = (ancestors, np.flatnonzero(apart.any(1)), chunks, roots)
        return cls(*(torch.from_numpy(np.array(x, np.int32)).to(subtree_end.device) for x in arrays))
