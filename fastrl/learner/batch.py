"""The episodes and columns of one call, and how they are cut into micro-batches."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.engine import Completion
from fastrl.models.packing import pack, tree_size
from fastrl.models.pass_memory import PassMemory
from fastrl.parallel import Ranks
from fastrl.types import PackedBatch, Trajectory, Turn

Episode = Completion | Trajectory
Together = int | Sequence[int] | None


class MicroBatch(NamedTuple):
    packed: PackedBatch  # its members are indices into the batch, in rising order
    episodes: list[Trajectory]
    sets: dict[int, int]  # the size of each set of `together` that it holds

    @property
    def divisible(self) -> bool:
        return len(self.sets or self.episodes) > 1


class Batch:
    """Checks what a call was given, and counts it over all ranks.

    With `split`, every rank was given the same episodes, and takes a share of them.
    """

    def __init__(
        self,
        episodes: Iterable[Episode],
        ranks: Ranks,
        split: bool,
        together: Together = None,
        active: Any = None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        self.episodes = _as_trajectories(episodes)
        self.lengths = [sum(turn.end - turn.start for turn in t.turns) for t in self.episodes]
        self.width = max(self.lengths, default=0)
        self._columns = {name: self._checked(name, column) for name, column in (columns or {}).items()}
        self._sets = None if together is None else self._sets_of(together)
        wanted = [True] * len(self.episodes)
        if active is not None:
            wanted = self._checked("active", torch.as_tensor(active), by_action=False).tolist()
        if self._sets is None:
            self._own = [i for i, length in enumerate(self.lengths) if length and wanted[i]]
        else:  # these are indices of sets
            self._own = [k for k, members in enumerate(self._sets) if any(wanted[i] for i in members)]

        own = (sum(self.lengths), sum(map(bool, self.lengths)), len(self._sets or ()), len(self._own))
        counts = ranks.gather(own)
        if split and len(set(counts)) > 1:
            raise ValueError("with split_batches, every rank must be given the same episodes")
        totals: Sequence[int] = counts[0] if split else [sum(column) for column in zip(*counts, strict=True)]
        self.total_actions, self.total_episodes, self.total_sets = totals[:3]
        self.empty = not totals[3]  # whether no rank has anything to compute
        if split and ranks.size > 1:
            self._own = self._share(ranks)

    def micro_batches(self, budget: int, device: torch.device, memory: PassMemory) -> list[MicroBatch]:
        """Packs this rank's episodes into `budget` tokens at a time, or one longer episode or set."""
        if self._sets is not None:
            return [
                self._of_sets(sets, budget, device, memory) for sets in self._runs_of_sets(budget, memory)
            ]
        # The others are blanked and not left out, so that the packer's errors name the caller's indices.
        own = set(self._own)
        episodes = [t if i in own else _BLANK for i, t in enumerate(self.episodes)]
        batches = pack(episodes, budget, device, memory, trunks=True)
        return [self._in_order(packed, packed.members, {}) for packed in batches]

    def columns(self, part: MicroBatch) -> dict[str, Any]:
        """Returns the columns, cut to the rows and the width of a micro-batch."""
        layout, rows = part.packed.layout, part.packed.members

        def cut(column: Tensor) -> Tensor:
            own = column[rows] if column.dim() == 1 else column[rows, : layout.shape[1]]
            return own.to(layout.device, non_blocking=layout.is_cuda)

        return {name: cut(x) if _by_episode(x) else x for name, x in self._columns.items()}

    def _checked(self, name: str, column: Any, by_action: bool = True) -> Any:
        if column is None or isinstance(column, Number | str):
            return column
        try:
            column = torch.as_tensor(column)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"the column {name} must be a tensor of [B] or [B, L]: {error}") from None
        count, shape = len(self.episodes), list(column.shape)
        if not by_action and shape != [count]:
            raise ValueError(f"{name} has shape {shape}, but there are {count} episodes")
        if shape and (shape[0] != count or (len(shape) > 1 and shape[1] < self.width)):
            raise ValueError(
                f"the column {name} has shape {shape}; expected [{count}] with a value for each episode, "
                f"or [{count}, {self.width}] with one for each action"
            )
        return column.detach()

    def _sets_of(self, together: int | Sequence[int]) -> list[range]:
        count = len(self.episodes)
        sizes: Any = [together] * (count // max(1, together)) if isinstance(together, int) else list(together)
        if sum(sizes) != count or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
            raise ValueError(f"together={together!r:.80} does not divide {count} episodes into sets")
        if 0 in self.lengths:
            raise ValueError(f"episode {self.lengths.index(0)} is compared with others, but has no tokens")
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def _share(self, ranks: Ranks) -> list[int]:
        """Deals out whole groups or sets, the largest first, each to the rank that has the least to do."""
        sets = self._sets
        groups = self._links() if sets else [episode.group for episode in self.episodes]
        keys = [groups[index] for index in self._own]
        tokens = Counter[int]()
        for index, key in zip(self._own, keys, strict=True):
            for episode in (self.episodes[i] for i in (sets[index] if sets else [index])):
                tokens[key] += len(episode.token_ids) - (episode.turns[0].start if key in tokens else 0)
        loads, homes = [0] * ranks.size, {}
        for key, count in tokens.most_common():
            homes[key] = loads.index(min(loads))
            loads[homes[key]] += count
        return [index for index, key in zip(self._own, keys, strict=True) if homes[key] == ranks.rank]

    def _runs_of_sets(self, budget: int, memory: PassMemory) -> Iterator[list[int]]:
        """Sets that have an episode in common, as the pairs of a ranking do, stay together like a group."""
        assert self._sets is not None
        run: list[int] = []
        present: set[tuple[int, ...]] = set()
        used = 0
        for _, linked in itertools.groupby(self._own, self._links().__getitem__):
            sets = {index: [self.episodes[row] for row in self._sets[index]] for index in linked}
            distinct = {tuple(t.token_ids): t for episodes in sets.values() for t in episodes}
            if run and used + tree_size(distinct.values()) > budget:
                yield run
                run, present, used = [], set(), 0
            longest = max(len(t.token_ids) for t in distinct.values())
            most = budget if budget == 1 else memory.most_tokens(budget, longest)
            for index, episodes in sets.items():
                size = tree_size(episodes)
                added = size - tree_size(t for t in episodes if tuple(t.token_ids) in present)
                if run and added and used + added > most:
                    yield run
                    run, present, used, added = [], set(), 0, size
                run.append(index)
                present.update(tuple(t.token_ids) for t in episodes)
                used += added
        if run:
            yield run

    def _links(self) -> list[int]:
        """Returns for each set the first of the neighbouring sets that episodes in common join it to."""
        firsts: list[int] = []
        present: set[tuple[int, ...]] = set()
        for index, rows in enumerate(self._sets or ()):
            own = {tuple(self.episodes[row].token_ids) for row in rows}
            if present.isdisjoint(own):
                present.clear()
            firsts.append(firsts[-1] if present else index)
            present |= own
        return firsts

    def _of_sets(self, sets: list[int], budget: int, device: torch.device, memory: PassMemory) -> MicroBatch:
        assert self._sets is not None
        rows = [row for index in sets for row in self._sets[index]]
        (packed,) = pack(
            [replace(self.episodes[row], group=0) for row in rows], budget, device, memory, whole=True
        )
        sizes = {index: len(self._sets[index]) for index in sets}
        return self._in_order(packed, [rows[member] for member in packed.members], sizes)

    def _in_order(self, packed: PackedBatch, rows: list[int], sets: dict[int, int]) -> MicroBatch:
        order = sorted(range(len(rows)), key=rows.__getitem__)
        packed = replace(packed, layout=packed.layout[order], members=sorted(rows))
        return MicroBatch(packed, [self.episodes[row] for row in packed.members], sets)


_BLANK = Trajectory([], [], [], 0)


def idle(device: torch.device) -> MicroBatch:
    """Returns one token of no episode, with which a rank that has no work keeps in step with the others."""
    episode = Trajectory([0, 0], [Turn(1, 2, None)], [0.0], 0)
    return MicroBatch(next(pack([episode], 1, device)), [episode], {})


def _by_episode(column: Any) -> bool:
    return isinstance(column, Tensor) and column.dim() > 0


def _as_trajectories(episodes: Iterable[Episode]) -> list[Trajectory]:
    """Completions of one prompt become a group, so that the prompt is computed once."""
    groups: dict[tuple[int, ...], int] = {}
    result = []
    for index, episode in enumerate(episodes):
        if isinstance(episode, Completion):
            prompt, stopped = episode.prompt_token_ids, episode.finish_reason == "stop"
            ids, group = [*prompt, *episode.token_ids], groups.setdefault(tuple(prompt), len(groups))
            turn, routing = (
                Turn(len(prompt), len(ids), None),
                () if episode.routing is None else (episode.routing,),
            )
            episode = Trajectory(ids, [turn], episode.logprobs, group, stopped, routing=routing)
        elif not isinstance(episode, Trajectory):
            hint = "; generate returns a list for each prompt, so join them" * isinstance(episode, list)
            raise TypeError(
                f"episode {index} must be a Completion or a Trajectory, not {type(episode).__name__}{hint}"
            )
        result.append(episode)
    return result


def joined(parts: Sequence[tuple[list[int], list[Tensor]]], count: int) -> list[Tensor]:
    """Puts the rows of micro-batches back in their places, padding their second dimension with zeros."""
    results = []
    for pieces in zip(*(tensors for _, tensors in parts), strict=True):
        shape = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
        results.append(pieces[0].new_zeros(count, *shape))
        for (rows, _), piece in zip(parts, pieces, strict=True):
            results[-1][(rows, *map(slice, piece.shape[1:]))] = piece
    return results
