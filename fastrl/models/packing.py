"""Lays sequences out as a forest, in batches of bounded size."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fastrl.types import PackedBatch, Trajectory

Branches = list[tuple[list[int], list[int]]]  # each with its token ids and the positions of its actions


def pack(
    trajectories: Sequence[Trajectory], max_tokens: int, device: torch.device | str = "cpu"
) -> Iterator[PackedBatch]:
    """Batches of at most `max_tokens` tokens, unless one episode alone is longer.

    A group stays together if it fits, so its prompt is computed once. Episodes with no action are left out.
    """
    for index, trajectory in enumerate(trajectories):
        _check(index, trajectory)
    episodes = [[branch for branch in t.sequences() if branch[1]] for t in trajectories]
    # Nothing is predicted from the last action or after it.
    inputs = {i: [ids[: actions[-1]] for ids, actions in e] for i, e in enumerate(episodes) if e}
    groups = defaultdict(list)
    for i in sorted(inputs, key=inputs.__getitem__):  # sorted, so that neighbours have the most in common
        groups[trajectories[i].group].append(i)

    def size(members: list[int], after: list[int]) -> int:
        rows = [inputs[after[-1]][-1] if after else [], *(row for i in members for row in inputs[i])]
        return sum(len(row) - _common(row, last) for last, row in itertools.pairwise(rows))

    members: list[int] = []
    used = 0
    for group in groups.values():
        for part in [group] if size(group, []) <= max_tokens else [[i] for i in group]:
            if members and used + size(part, members) > max_tokens:
                yield _forest(episodes, members, device)
                members, used = [], 0
            used += size(part, members)
            members += part
    if members:
        yield _forest(episodes, members, device)


def _check(index: int, trajectory: Trajectory) -> None:
    bounds = [bound for turn in trajectory.turns for bound in (turn.start, turn.end)]
    if bounds and bounds[0] < 1:
        raise ValueError(f"trajectory {index} begins with an action; a prompt token must come first")
    if any(a > b for a, b in itertools.pairwise([*bounds, len(trajectory.token_ids)])):
        raise ValueError(
            f"the turns of trajectory {index} overlap, are out of order or reach past its tokens"
        )
    starts = [0, *trajectory.branches, len(trajectory.token_ids)]
    if trajectory.branches and (starts != sorted(set(starts)) or {*starts} & {*trajectory.actions}):
        raise ValueError(f"the branches of trajectory {index} are out of order, or one begins with an action")
    if (lowest := min(trajectory.token_ids, default=0)) < 0:
        raise ValueError(f"trajectory {index} holds the negative token id {lowest}")


def _common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _forest(episodes: Sequence[Branches], members: list[int], device: torch.device | str) -> PackedBatch:
    tokens: list[int] = []
    positions: list[int] = []
    ends: list[int] = []
    targets: dict[tuple[int, int], int] = {}
    lines: list[list[int]] = []
    path: list[int] = []  # the rows of the previous sequence
    previous: list[int] = []
    for member in members:
        lines.append([])
        for ids, actions in episodes[member]:
            sequence = ids[: actions[-1]]
            shared = _common(sequence, previous)
            path[shared:] = range(len(tokens), len(tokens) + len(sequence) - shared)
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            ends += [0] * (len(sequence) - shared)
            for row in path:
                ends[row] = len(tokens)
            previous = sequence
            lines[-1] += [targets.setdefault((path[t - 1], ids[t]), len(targets)) for t in actions]
    layout = np.full((len(members), max(map(len, lines))), -1)
    for padded, line in zip(layout, lines, strict=True):
        padded[: len(line)] = line
    rows, predicted = torch.tensor(list(targets), device=device).T.contiguous()
    return PackedBatch(
        tokens=torch.tensor(tokens, device=device),
        positions=torch.tensor(positions, dtype=torch.int32, device=device),
        subtree_end=torch.tensor(ends, dtype=torch.int32, device=device),
        target_rows=rows,
        target_tokens=predicted,
        layout=torch.from_numpy(layout).to(device),
        members=members,
    )
