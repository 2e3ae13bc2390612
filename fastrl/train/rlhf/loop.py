"""The last step of RLHF: the reward model pays, and the judge only sees the held-out answers."""

from collections.abc import Sequence
from typing import Any

import torch

from fastrl.train import setup
from fastrl.train.base_loop import Activity, Assessment
from fastrl.train.config import TrainConfig
from fastrl.train.judged.loop import JudgedLoop
from fastrl.train.judged.queries import Oracle
from fastrl.train.learner import Learner
from fastrl.train.loop import Loop, Samples
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics
from fastrl.types import Trajectory


class RlhfLoop(JudgedLoop):
    """`earlier` is what the summary should say of the stages before."""

    def __init__(self, config: TrainConfig, task: Task, oracle: Oracle, earlier: dict[str, Any]) -> None:
        model, collector, autocast = setup.load_policy(config, task)
        sampling = setup.sampling_params(config, config.group_size, config.temperature)
        super().__init__(collector, Learner(model, config, autocast), task, sampling, oracle)
        self.collector, self.earlier = collector, earlier
        # A classifier can score one answer. Any other judge compares it with the starting policy's.
        is_classifier = str(config.judge).startswith("classifier:")
        self._log_odds = getattr(oracle.judge, "reward", None) if is_classifier else None
        self._examiner = Loop if self._log_odds else JudgedLoop
        self._latest: list[Trajectory] = []
        self._assessed: tuple[int, Assessment] | None = None

    def describe(self) -> list[str]:
        prompts = f"{len(self.problems)} prompts, and {len(self.held_out)} held out"
        return [Loop.describe(self)[0], f"{self.config.data or 'generated film reviews'}: {prompts}"]

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        return Loop.learn(self, samples)  # which asks the judge nothing

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        self._latest = self._examiner.held_out_episodes(self, activity)
        return self._latest

    def assess(self, activity: Activity) -> Assessment:
        if self._assessed is None or self._assessed[0] != self.steps_done:  # the last step's is asked twice
            figures = self._examiner.assess(self, activity)["result"]
            self._assessed = self.steps_done, {"result": self._result(figures) if self._latest else {}}
        return self._assessed[1]

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        return self._examiner.compare(self, before, after) | self.earlier

    def _result(self, figures: dict[str, float]) -> dict[str, float]:
        # The others would grade the answers by the reward model, whose scale means nothing.
        kept = ("reward", "length", "truncated", "win_rate", "preference", "compared")
        result = {name: value for name, value in figures.items() if name in kept}
        if self._log_odds:
            texts = ([t.info[key] for t in self._latest] for key in ("prompt", "completion"))
            result["score"] = result["judge"] = torch.tensor(self._log_odds(*texts)).sigmoid().mean().item()
        if self.learner.reference is not None:
            result["kl"] = self._kl(self._latest) if self.steps_done else 0.0
        return result

    def _kl(self, episodes: Sequence[Trajectory]) -> float:
        """An answer's mean log-ratio to the starting model, in nats."""
        width = max(len(t.logprobs) for t in episodes)
        (policy,), (start,) = (
            self.learner.measure(episodes, width, reference) for reference in (False, True)
        )
        return (policy - start).sum().item() / len(episodes)
