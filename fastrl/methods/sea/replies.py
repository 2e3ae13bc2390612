"""Many first replies to each problem. An environment only opens the conversation, and is never stepped."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace

from fastrl.engine import SamplingParams
from fastrl.parallel import Ranks
from fastrl.parallel.rollouts import SharedCollector
from fastrl.rollout.collector import Collector
from fastrl.train import setup
from fastrl.types import Problem, Trajectory


def first_replies(collector: Collector, ranks: Ranks) -> SharedCollector:
    if collector.make_env is None:
        return setup.shared(collector, ranks)
    local = FirstReplies(**{f.name: getattr(collector, f.name) for f in fields(collector) if f.init})
    return replace(setup.shared(local, ranks), prompts=FirstReplies.prompts)


@dataclass(frozen=True)
class FirstReplies(Collector):
    def prompts(self, problems: Sequence[Problem]) -> list[Hashable]:
        return [tuple(self._opening(problem)[0]) for problem in problems]

    def _play(self, problems: Sequence[Problem], params: SamplingParams) -> list[Trajectory]:
        return self.first_replies(problems, params)
