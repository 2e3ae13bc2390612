"""A supervised stage: the problems that RL would meet, each with its demonstration or answer."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastrl.models.loading import context_length
from fastrl.rollout.chat_format import ChatFormat
from fastrl.rollout.demonstrations import Exchange, recited
from fastrl.train import setup
from fastrl.train.config import TrainConfig
from fastrl.train.loop import Loop, Samples
from fastrl.train.supervised import SupervisedLearner
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics
from fastrl.train.warm_up import fitted, played
from fastrl.types import Problem, Trajectory


class Imitation(Loop):
    def __init__(self, config: TrainConfig, task: Task) -> None:
        model, collector, autocast = setup.load_policy(config, task)
        learner: Any = SupervisedLearner(model, config, autocast)
        super().__init__(collector, learner, task.problems, setup.sampling_params(config), task.held_out)
        self._task, self._format = task, ChatFormat(self.tokenizer, config.chat_template)
        self._context = context_length(model, self.tokenizer)

    def sample(self) -> Samples:
        start, count = time.perf_counter(), self.config.prompts_per_step
        problems = [self.problem(self.problems_used + index) for index in range(count)]
        episodes = demonstrations(self.config, self._task, problems)
        if self._task.make_env:
            lessons = [fitted(episode, self._format, self._context) for episode in episodes]
        else:  # with each prompt as a rollout would put it
            put = self.collector._prompt
            lessons = [
                recited([(put(prompt), (), reply)], self._format) for ((prompt, _, reply),) in episodes
            ]
        batch = [replace(lesson, group=group) for group, lesson in enumerate(lessons)]
        return Samples(batch, batch, {}, time.perf_counter() - start)

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        start = time.perf_counter()
        metrics = self.learner.update(samples.batch)
        self.collector.engine.update_weights(self.learner.model.named_parameters())
        self.steps_done += 1
        self.problems_used += self.config.prompts_per_step
        seconds = samples.seconds + time.perf_counter() - start
        return {"step": self.steps_done, "reward": None, **metrics, "step_seconds": seconds}, samples.batch

    def state(self) -> dict[str, Any]:
        return {"problems_used": self.problems_used, "prompts": self._fingerprint()}

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().restore({**state, "policy_version": 0}, tensors)


def demonstrations(config: TrainConfig, task: Task, problems: Sequence[Problem]) -> Iterator[list[Exchange]]:
    if task.make_env:
        return played(config, [(task.make_env, problem) for problem in problems], "a supervised stage")
    return map(_answered, problems)


def _answered(problem: Problem) -> list[Exchange]:
    if (answer := problem.columns.get("answer")) is None:
        raise ValueError(f"a supervised stage needs answers, and {problem.source} has none")
    return [(problem.prompt, (), str(answer[0] if isinstance(answer, list | tuple) else answer))]
