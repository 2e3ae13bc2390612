"""Keeps recent episodes, to be trained on again."""

import dataclasses
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from numbers import Integral

from fastrl.types import Trajectory


class ReplayBuffer:
    """At most `capacity` trajectories. Groups leave whole, the oldest first, as a baseline needs them all."""

    def __init__(self, capacity: int, *, seed: int = 0) -> None:
        self.capacity = _whole("capacity", capacity, 1)
        self._groups: deque[list[Trajectory]] = deque()
        self._ids = itertools.count()
        self._random = random.Random(seed)

    def __len__(self) -> int:
        return sum(map(len, self._groups))

    def __iter__(self) -> Iterator[Trajectory]:
        return itertools.chain.from_iterable(self._groups)

    def extend(self, trajectories: Iterable[Trajectory]) -> None:
        """Adds one rollout. Its groups get new ids, because every rollout counts its own from 0."""
        groups = defaultdict(list)
        for index, trajectory in enumerate(trajectories):
            if not isinstance(trajectory, Trajectory):
                raise TypeError(f"item {index} must be a Trajectory, not {type(trajectory).__name__}")
            groups[trajectory.group].append(trajectory)
        if (largest := max(map(len, groups.values()), default=0)) > self.capacity:
            raise ValueError(f"a group of {largest} trajectories exceeds the capacity of {self.capacity}")
        for members, group in zip(groups.values(), self._ids, strict=False):
            self._groups.append([dataclasses.replace(member, group=group) for member in members])
        excess = len(self) - self.capacity
        while excess > 0:
            excess -= len(self._groups.popleft())

    def sample(self, count: int, *, groups: bool = False) -> list[Trajectory]:
        """Draws `count` different trajectories, or with `groups` all those of `count` different groups."""
        units = list(self._groups) if groups else [[trajectory] for trajectory in self]
        if _whole("count", count, 0) > len(units):
            what = "groups" if groups else "trajectories"
            raise ValueError(f"cannot sample {count} {what}: the buffer holds {len(units)}")
        return [trajectory for unit in self._random.sample(units, count) for trajectory in unit]

    def drop_stale(self, version: int, max_staleness: int) -> int:
        """Drops each group with a turn sampled more than `max_staleness` versions before `version`.

        Returns the number of trajectories that went.
        """
        oldest = _whole("version", version, 0) - _whole("max_staleness", max_staleness, 0)
        before = len(self)
        self._groups = deque(
            group
            for group in self._groups
            if all(turn.policy_version >= oldest for member in group for turn in member.turns)
        )
        return before - len(self)


def _whole(name: str, value: int, lowest: int) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value}")
    return int(value)
