"""Lays sequences out as a forest, in batches of bounded size."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fastrl.models.pass_memory import RECOMPUTED, PassMemory
from fastrl.types import PackedBatch, Trajectory


class Branch(NamedTuple):
    ids: list[int]
    actions: list[int]  # their positions
    routing: np.ndarray | None  # of its first tokens


Branches = list[Branch]
Members = list[int]

MOST_REPEATED = 0.05  # of a group's tokens: up to here, computing a prompt again is simpler and as fast


def pack(
    trajectories: Sequence[Trajectory],
    max_tokens: int,
    device: torch.device | str = "cpu",
    memory: PassMemory | None = None,
    whole: bool = False,
    trunks: bool = False,
) -> Iterator[PackedBatch]:
    """Batches of at most `max_tokens` tokens, unless one episode alone is longer, or one batch if `whole`.

    A group stays together if it fits, so its prompt is computed once. Given the model's `memory`, so does
    a larger one, and enough layers are recomputed that it takes no more memory. With `trunks`, a group
    may instead become several batches that share their prompt. Episodes with no action are left out.
    """
    for index, trajectory in enumerate(trajectories):
        _check(index, trajectory)
    episodes = [_branches(trajectory) for trajectory in trajectories]
    inputs = {i: _inputs(branches) for i, branches in enumerate(episodes) if branches}
    groups = defaultdict(list)
    for i in sorted(inputs, key=inputs.__getitem__):  # sorted, so that neighbours have the most in common
        groups[trajectories[i].group].append(i)
    plan = _Plan(inputs, max_tokens, memory or PassMemory())
    for key, group in list(groups.items()) if trunks and not whole else ():
        # The rows from which actions are predicted stay with their episodes.
        first = min(branch.actions[0] for i in group for branch in episodes[i]) - 1
        length, parts = plan.around_trunk(group, first)
        if parts:
            del groups[key]
            yield from _sharing(episodes, parts, length, device)
    batches = [[i for group in groups.values() for i in group]] if whole else plan.batches(groups.values())
    for members in filter(None, batches):
        recomputed = plan.memory.layers_to_recompute(plan.size(members), plan.room(members))
        yield _forest(episodes, members, recomputed, device)


def tree_size(trajectories: Iterable[Trajectory]) -> int:
    """How many tokens one batch of these has."""
    episodes = sorted(_inputs(_branches(trajectory)) for trajectory in trajectories)
    return _added([], *itertools.chain(*episodes))


def _branches(trajectory: Trajectory) -> Branches:
    both = itertools.zip_longest(trajectory.sequences(), trajectory.routing)
    return [Branch(ids, actions, routing) for (ids, actions), routing in both if actions]


def _inputs(branches: Branches) -> list[list[int]]:
    """Nothing is predicted from the last action or after it."""
    return [ids[: actions[-1]] for ids, actions, _ in branches]


def _added(*rows: list[int]) -> int:
    """The tokens that all the rows but the first add to a forest."""
    return sum(len(b) - _common(a, b) for a, b in itertools.pairwise(rows))


class _Plan:
    """Decides which episodes share a batch."""

    def __init__(self, inputs: dict[int, list[list[int]]], budget: int, memory: PassMemory) -> None:
        self.inputs, self.budget, self.memory = inputs, budget, memory
        self._sizes: dict[tuple[int | None, int], int] = {}

    def batches(self, groups: Iterable[Members]) -> Iterator[Members]:
        parts = []
        for group in groups:
            singles = [[i] for i in group]
            if self.memory.padded or self.budget == 1:  # the way to ask for one episode at a time
                parts += singles
            elif self.size(group) <= self.budget:
                parts.append(group)
            else:
                most = self.memory.most_tokens(self.budget, self.longest(group))
                stretched = list(self._filled(singles, most))
                work = sum(self.memory.work(self.size(x), self.room(x)) for x in stretched)
                # A short prompt costs less to compute again than layers do.
                if self.memory.kept and work < sum(map(self.size, self._filled(singles, self.budget))):
                    yield from stretched
                else:
                    parts += singles
        yield from self._padded(parts) if self.memory.padded else self._filled(parts, self.budget)

    def around_trunk(self, group: Members, longest: int) -> tuple[int, list[Members]]:
        """Returns the tokens that its parts would share, and those parts, unless that gains nothing."""
        size, room = self.size(group), self.room(group)
        if not self.memory.shared or self.budget == 1 or size <= room:
            return 0, []
        rows = [row for i in group for row in self.inputs[i]]
        length, singles = min(longest, _common(min(rows), max(rows))), [[i] for i in group]
        repeated = length * (len(list(self._filled(singles, self.budget))) - 1)
        fits = size <= self.memory.most_tokens(self.budget, self.longest(group))
        if repeated <= MOST_REPEATED * size or (
            fits and self.memory.work(size, room) <= size + RECOMPUTED * length
        ):
            return 0, []
        # The part that holds the prompt runs last. In the others, only the mixers keep anything of it.
        holder = next(self._filled(singles, room))
        return length, [*self._filled(singles[len(holder) :], room + length // 2), holder]

    def size(self, members: Members, after: int | None = None) -> int:
        """The tokens that they add to a forest whose last episode is `after`."""
        return sum(self._added(last, i) for last, i in zip([after, *members], members, strict=False))

    def room(self, members: Members) -> int:
        """The tokens that there must be memory for in any case."""
        return max(self.budget, self.longest(members))

    def longest(self, members: Members) -> int:
        return max(self._added(None, i) for i in members)

    def _added(self, last: int | None, episode: int) -> int:
        if (last, episode) not in self._sizes:
            before = [] if last is None else self.inputs[last][-1]
            self._sizes[last, episode] = _added(before, *self.inputs[episode])
        return self._sizes[last, episode]

    def _filled(self, parts: list[Members], limit: int) -> Iterator[Members]:
        members: Members = []
        used = 0
        for part in parts:
            if members and used + self.size(part, members[-1]) > limit:
                yield members
                members, used = [], 0
            used += self.size(part, members[-1] if members else None)
            members += part
        yield members

    def _padded(self, parts: list[Members]) -> Iterator[Members]:
        """Nothing is shared and every row is as long as the longest, so like lengths go together."""
        members: Members = []
        rows = 0
        for width, i in sorted((max(map(len, self.inputs[i])), i) for (i,) in parts):
            if members and (rows + len(self.inputs[i])) * width > self.budget:
                yield members
                members, rows = [], 0
            members.append(i)
            rows += len(self.inputs[i])
        yield members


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
    if len(trajectory.routing) not in (0, len(starts) - 1):
        raise ValueError(f"trajectory {index} must have a routing for each of its branches, or none at all")
    if (lowest := min(trajectory.token_ids, default=0)) < 0:
        raise ValueError(f"trajectory {index} holds the negative token id {lowest}")


def _common(a: list[int], b: list[int]) -> int:
    """The length of the prefix that they share, by halving, since slices compare far faster than a loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _sharing(
    episodes: Sequence[Branches], parts: list[Members], length: int, device: torch.device | str
) -> Iterator[PackedBatch]:
    """Batches that all begin with the same `length` tokens, which all but the last leave out."""
    ids, _, routing = episodes[parts[-1][0]][0]
    trunk = _forest([[Branch(ids, [length], routing)]], [0], 0, device)
    for members in parts[:-1]:
        batch = _forest(episodes, members, 0, device)
        yield replace(
            batch,
            tokens=batch.tokens[length:].clone(),
            positions=batch.positions[length:].clone(),
            subtree_end=batch.subtree_end[length:] - length,
            target_rows=batch.target_rows - length,
            routing=None if batch.routing is None else batch.routing[length:],
            trunk=trunk,
            left_out=length,
        )
    yield replace(_forest(episodes, parts[-1], 0, device), trunk=trunk)


def _forest(
    episodes: Sequence[Branches], members: Members, recomputed: int, device: torch.device | str
) -> PackedBatch:
    branches = [branch for member in members for branch in episodes[member]]
    tokens: list[int] = []
    predicted: list[int] = []
    previous: list[int] = []
    positions, rows = [], []
    ends = np.empty(sum(branch.actions[-1] for branch in branches), np.int32)
    path = np.empty(max(branch.actions[-1] for branch in branches), np.int64)  # the rows of the last sequence
    known = next((branch.routing for branch in branches if branch.routing is not None), None)
    routing = None if known is None else np.full((len(ends), *known.shape[1:]), -1, np.int16)
    for ids, actions, sampled in branches:
        sequence = ids[: actions[-1]]
        shared = _common(sequence, previous)
        positions.append(np.arange(shared, len(sequence), dtype=np.int32))
        path[shared : len(sequence)] = positions[-1] + (len(tokens) - shared)
        tokens += sequence[shared:]
        ends[path[: len(sequence)]] = len(tokens)
        rows.append(path[np.array(actions) - 1])
        predicted += map(ids.__getitem__, actions)
        previous = sequence
        if routing is not None and sampled is not None:  # a shared token keeps the first that is known
            own = path[: min(len(sequence), len(sampled))]
            (open_,) = (routing[own, 0, 0] < 0).nonzero()
            routing[own[open_]] = sampled[open_]

    # Episodes that take one action from one prefix share its target.
    pairs = np.stack([np.concatenate(rows), np.array(predicted)])
    order = np.lexsort(pairs[::-1])
    new = np.diff(pairs[:, order], prepend=-1).any(0)
    targets = np.empty_like(order)
    targets[order] = new.cumsum() - 1
    counts = np.array([sum(len(branch.actions) for branch in episodes[member]) for member in members])
    layout = np.full((len(members), counts.max()), -1)
    layout[np.arange(counts.max()) < counts[:, None]] = targets
    arrays = (np.array(tokens), np.concatenate(positions), ends[: len(tokens)], *pairs[:, order[new]], layout)
    tensors = [torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays]
    experts = None if routing is None else torch.from_numpy(routing[: len(tokens)]).to(device)
    return PackedBatch(*tensors, members, recomputed, experts)  # type: ignore[arg-type, call-arg]
