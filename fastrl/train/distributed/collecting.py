"""Every rank samples and scores some of a batch's problems."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fastrl.engine import SamplingParams
from fastrl.rollout.arena import from_episode
from fastrl.rollout.collector import Collector, Rollout
from fastrl.train.distributed.ranks import Ranks
from fastrl.types import Problem

unshown_warnings: list[str] = []  # of a rank that does not print


@dataclass(frozen=True)
class ParallelCollector(Collector):
    """Each episode gets the random stream that it would have in one process."""

    ranks: Ranks = field(kw_only=True)

    @classmethod
    def of(cls, collector: Collector, ranks: Ranks) -> "ParallelCollector":
        return cls(**{f.name: getattr(collector, f.name) for f in fields(collector) if f.init}, ranks=ranks)

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        results = self.ranks.call(_collect_own, problems, params, step, max_steps)
        for message in dict.fromkeys(message for _, messages in results for message in messages):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self.joined([rollout for rollout, _ in results])

    def shares(self, problems: Sequence[Problem]) -> list[list[int]]:
        count, size = len(problems), self.ranks.size
        if self.make_env:  # an episode's stream follows from its place in the batch
            bounds = [-(-count * rank // size) for rank in range(size + 1)]
            return [list(range(*ends)) for ends in itertools.pairwise(bounds)]
        # A reply's follows from its prompt, and from how often one engine has met that prompt in the batch.
        shares: list[list[int]] = [[] for _ in range(size)]
        homes: dict[str, list[int]] = {}
        for index, problem in enumerate(problems):
            homes.setdefault(repr(problem.prompt), min(shares, key=len)).append(index)
        return shares


def _collect_own(
    loop: Any, problems: Sequence[Problem], params: SamplingParams, step: int, max_steps: int
) -> tuple[Rollout, list[str]]:
    collector: ParallelCollector = loop.collector
    own = collector.shares(problems)[collector.ranks.rank]
    unshown_warnings.clear()  # rank 0 has had the same from the work that all do alike
    with collector.ranks.signals.allowed():
        if not own:
            return Rollout([], {}), []
        if collector.make_env:
            params = from_episode(params, own[0] * params.n)
        rollout = Collector.collect(collector, [problems[i] for i in own], params, step, max_steps)
    trajectories = [replace(t, group=own[t.group]) for t in rollout.trajectories]
    return Rollout(trajectories, rollout.metrics), unshown_warnings
