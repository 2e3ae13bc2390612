"""A supervised stage: the problems that RL would meet, each with its demonstration or answer."""

import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastrl.rollout.chat_format import ChatFormat
from fastrl.rollout.demonstrations import Exchange, demonstrate, recited
from fastrl.train import setup
from fastrl.train.config import TrainConfig
from fastrl.train.loop import Loop, Samples
from fastrl.train.supervised import SupervisedLearner
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics
from fastrl.types import Problem, Trajectory


class Imitation(Loop):
    def __init__(self, config: TrainConfig, task: Task) -> None:
        model, collector, autocast = setup.load_policy(config, task)
        learner: Any = SupervisedLearner(model, config, autocast)
        super().__init__(collector, learner, task.problems, setup.sampling_params(config), task.held_out)
        self._task, self._format = task, ChatFormat(self.tokenizer, config.chat_template)

    def sample(self) -> Samples:
        start, batch = time.perf_counter(), []
        for group in range(self.config.prompts_per_step):
            problem = self.problem(self.problems_used + group)
            exchanges = demonstration(self.config, self._task, problem)
            if not self._task.make_env:  # as a rollout would put it
                exchanges = [(self.collector._prompt(problem.prompt), (), exchanges[0][2])]
            batch.append(recited(exchanges, self._format, group))
        return Samples(batch, batch, {}, time.perf_counter() - start)

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        start = time.perf_counter()
        metrics = self.learner.update(samples.batch)
        self.collector.engine.update_weights(self.learner.model.named_parameters())
        self.steps_done += 1
        self.problems_used += len(samples.batch)
        seconds = samples.seconds + time.perf_counter() - start
        return {"step": self.steps_done, "reward": None, **metrics, "step_seconds": seconds}, samples.batch

    def state(self) -> dict[str, Any]:
        return {"problems_used": self.problems_used, "prompts": self._fingerprint()}

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().restore({**state, "policy_version": 0}, tensors)


def demonstration(config: TrainConfig, task: Task, problem: Problem) -> list[Exchange]:
    if task.make_env:
        try:
            return list(demonstrate(task.make_env, problem, config.max_turns))
        except NotImplementedError as error:
            raise ValueError(f"a supervised stage needs a scripted player, but {error}") from None
    if (answer := problem.columns.get("answer")) is None:
        raise ValueError(f"a supervised stage needs answers, and {problem.source} has none")
    return [(problem.prompt, (), str(answer[0] if isinstance(answer, list | tuple) else answer))]
