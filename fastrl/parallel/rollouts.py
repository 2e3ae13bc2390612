"""Sharing a batch of problems among several engines, so that it gets the episodes that one would give it."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from fastrl.engine import SamplingParams
from fastrl.parallel.ranks import Ranks
from fastrl.rollout.arena import from_episode
from fastrl.rollout.collector import Collector, Rollout
from fastrl.types import Problem


@dataclass(frozen=True)
class Share:
    """One engine's part of a batch."""

    numbers: list[int]  # of its problems in the batch
    problems: list[Problem]
    params: SamplingParams

    def collect(self, collector: Collector, step: int, max_steps: int) -> Rollout:
        """Groups are numbered as in the whole batch."""
        trajectories, metrics = collector.collect(self.problems, self.params, step, max_steps)
        return Rollout([replace(t, group=self.numbers[t.group]) for t in trajectories], metrics)


def shares(
    problems: Sequence[Problem], params: SamplingParams, engines: int, prompts: Sequence[Hashable] | None
) -> list[Share]:
    """Returns at most one share for each engine.

    The random draws of an environment's episode follow from its place in the batch. Those of a single reply
    follow from its prompt and how often the engine has met it, so equal `prompts` stay together.
    """
    bundles = defaultdict(list)
    for number, key in enumerate(prompts or range(len(problems))):
        bundles[key].append(number)
    parts, count, result = list(bundles.values()), min(engines, len(bundles)), []
    for start, end in itertools.pairwise(len(parts) * i // count for i in range(count + 1)):
        numbers = sorted(itertools.chain(*parts[start:end]))
        own = params if prompts else from_episode(params, numbers[0] * params.n)
        result.append(Share(numbers, [problems[i] for i in numbers], own))
    return result


def prompts_of(collector: Collector, problems: Sequence[Problem]) -> Sequence[Hashable] | None:
    return None if collector.has_turns else [ascii(problem.prompt) for problem in problems]


@dataclass
class SharedCollector:
    """Every rank samples and scores its share, and returns the whole batch."""

    local: Collector
    ranks: Ranks
    while_alone: Callable[[], AbstractContextManager[Any]] = (
        contextlib.nullcontext
    )  # around a rank's own work
    prompts: Callable[[Any, Sequence[Problem]], Sequence[Hashable] | None] = prompts_of
    _warned: set[str] = field(default_factory=set)

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        rank, size = self.ranks.rank, self.ranks.size
        if size == 1:
            return self.local.collect(problems, params, step, max_steps)
        with self.while_alone(), warnings.catch_warnings(record=True) as caught:
            own = shares(problems, params, size, self.prompts(self.local, problems))[rank : rank + 1]
            rollouts = [share.collect(self.local, step, max_steps) for share in own]
        results = self.ranks.gather((rollouts, [str(warning.message) for warning in caught]))
        for message in (message for _, messages in results for message in messages):
            if message not in self._warned:  # only the first rank prints
                self._warned.add(message)
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self.local.joined([rollout for rollouts, _ in results for rollout in rollouts])
