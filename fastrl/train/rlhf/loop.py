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
from fastrl.train.loop import Loop
from fastrl.train.tasks import Task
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
        self._latest: list[Trajectory] = []

    def describe(self) -> list[str]:
        prompts = f"{len(self.problems)} prompts, and {len(self.held_out)} held out"
        return [Loop.describe(self)[0], f"{self.config.data or 'generated film reviews'}: {prompts}"]

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        self._latest = (Loop if self._log_odds else JudgedLoop).held_out_episodes(self, activity)
        return self._latest

    def assess(self, activity: Activity) -> Assessment:
        assessment = (Loop if self._log_odds else JudgedLoop).assess(self, activity)
        if not (episodes := self._latest):
            return assessment
        # The other figures would grade the answers by the reward model, whose scale means nothing.
        kept = ("reward", "length", "truncated", "win_rate", "preference", "compared")
        result = {name: value for name, value in assessment["result"].items() if name in kept}
        if self._log_odds:
            texts = ([t.info[key] for t in episodes] for key in ("prompt", "completion"))
            result["score"] = (
                torch.tensor(self._log_odds(*texts), dtype=torch.float64).sigmoid().mean().item()
            )
        if self.learner.reference is not None:
            result["kl"] = self._kl(episodes) if self.steps_done else 0.0
        return {"result": result}

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        return (Loop if self._log_odds else JudgedLoop).compare(self, before, after) | self.earlier

    def _kl(self, episodes: Sequence[Trajectory]) -> float:
        """An answer's mean log-ratio to the starting model, in nats."""
        width = max(len(t.logprobs) for t in episodes)
        (policy,), (start,) = (
            self.learner.measure(episodes, width, reference) for reference in (False, True)
        )
        return (policy - start).sum().item() / len(episodes)
