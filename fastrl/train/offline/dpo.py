"""`dpo`: learning from preferences with no reward model."""

from collections.abc import Sequence
from typing import Any

from fastrl.envs.data.examples import Example
from fastrl.envs.data.preferences import read_preferences
from fastrl.train.offline.config import DpoConfig
from fastrl.train.offline.loop import OfflineLoop, Totals, placement, require, run_offline
from fastrl.train.offline.tokens import Policy
from fastrl.train.pairs import Pair, PairLearner
from fastrl.train.updater import Metrics

NEXT = "fastrl eval --model {model} --data PROBLEMS, or fastrl train with the same flags"


def dpo(config: DpoConfig, *, resume: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Runs the job and returns its summary."""
    require(config, DpoConfig)
    return run_offline(DpoLoop, NEXT, config, resume, quiet)


class DpoLoop(OfflineLoop):
    learner: PairLearner

    def __init__(self, config: DpoConfig) -> None:
        device, autocast = placement(config)
        self.policy = policy = Policy(config, read_preferences(config.data, **config.columns))
        loss = config.model_dump(include={"loss", "beta", "label_smoothing"})
        learner = PairLearner(policy.model.to(device), config, autocast, **loss)
        super().__init__(learner, policy.tokenizer, policy.examples)

    def update(self, batch: Sequence[Example]) -> Metrics:
        return self.learner.update(self._pairs(batch))

    def measure(self, batch: Sequence[Example]) -> Totals:
        pairs = self._pairs(batch)
        return self.learner.evaluate(pairs), len(pairs)

    def _pairs(self, batch: Sequence[Example]) -> list[Pair]:
        encoded = [(example, self.policy.encode(example)) for example in batch]
        return [(answers[i], answers[j]) for example, answers in encoded for i, j in example.pairs()]
