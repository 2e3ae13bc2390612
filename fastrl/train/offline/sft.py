"""`sft`: imitating the assistant's turns."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fastrl.envs.data.demonstrations import read_demonstrations
from fastrl.envs.data.examples import Example
from fastrl.train.base_loop import Activity, Assessment
from fastrl.train.offline.config import SftConfig
from fastrl.train.offline.loop import OfflineLoop, Totals, placement, require, run_offline
from fastrl.train.offline.tokens import Policy
from fastrl.train.supervised import SupervisedLearner
from fastrl.train.updater import Metrics
from fastrl.types import Trajectory

NEXT = "fastrl reward --model {model} --data PAIRS, or fastrl dpo with the same flags"


def sft(config: SftConfig, *, resume: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Runs the job and returns its summary."""
    require(config, SftConfig)
    return run_offline(SftLoop, NEXT, config, resume, quiet)


class SftLoop(OfflineLoop):
    learner: SupervisedLearner
    eval_metric = ("token_probability", "token_probability")

    def __init__(self, config: SftConfig) -> None:
        columns = config.model_dump(include={"prompt_column", "answer_column"})
        device, autocast = placement(config)
        self.policy = policy = Policy(config, read_demonstrations(config.data, **columns))
        learner = SupervisedLearner(policy.model.to(device), config, autocast)
        super().__init__(learner, policy.tokenizer, policy.examples)

    def update(self, batch: Sequence[Example]) -> Metrics:
        return self.learner.update(self._encode(batch))

    @torch.no_grad()
    def measure(self, batch: Sequence[Example]) -> Totals:
        trajectories = self._encode(batch)
        logp = sum(self.learner.forward(part)[0].sum().item() for part in self.learner.pack(trajectories))
        tokens = sum(len(trajectory.logprobs) for trajectory in trajectories)
        return {"loss": -logp / tokens}, tokens

    def assess(self, activity: Activity) -> Assessment:
        result = super().assess(activity)["result"]
        return {"result": result and result | {"token_probability": math.exp(-result["loss"])}}

    def _encode(self, batch: Sequence[Example]) -> list[Trajectory]:
        return [self.policy.encode(example, group)[0] for group, example in enumerate(batch)]
