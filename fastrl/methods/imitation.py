"""Supervised learning on the problems that RL would meet, each with its demonstration or answer."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastrl.chat import ChatFormat
from fastrl.config.train import TrainConfig
from fastrl.learner import Learner, losses
from fastrl.models.loading import context_length
from fastrl.rollout.collector import Collector
from fastrl.rollout.demonstrations import Exchange, demonstrate, recited
from fastrl.rollout.episode import MakeEnv, describe, runs_inline
from fastrl.rollout.workers import within
from fastrl.train import setup
from fastrl.train.loop import Loop
from fastrl.train.parts import Batch, Minimize, Source, State
from fastrl.train.rollouts import ProblemOrder
from fastrl.train.tasks import Task
from fastrl.types import Problem, Trajectory
from fastrl.user_code.calling import attempt

NEEDED_BY = "a supervised stage"
HOPELESS = 8  # if a batch begins with this many lost episodes, the environment is taken to be broken


def imitation_loop(config: TrainConfig, task: Task) -> Loop:
    learner, collector = setup.load_policy(config, task)
    source = Demonstrations(config, collector, learner, setup.problem_order(config, task))
    evaluator = setup.held_out_rewards(config, setup.shared(collector, learner.ranks), task.held_out)
    loss, schedule = Minimize(learner, losses.supervised_loss), setup.schedule_of(config, config.steps)
    return Loop(learner, source, loss, evaluator, config.steps, schedule)


@dataclass
class Demonstrations(Source):
    config: TrainConfig
    collector: Collector
    learner: Learner
    order: ProblemOrder

    def sample(self, step: int) -> Batch:
        problems, make_env = self.order.batch(self.order.used)[0], self.collector.make_env
        if make_env:
            plays = played(self.config, [(make_env, problem) for problem in problems], NEEDED_BY)
            lessons = as_episodes(self.config, self.learner, plays)
        else:
            lessons = [self.collector.recite(problem, _answer(problem)) for problem in problems]
        episodes = [replace(lesson, group=group) for group, lesson in enumerate(lessons)]
        return Batch(episodes, logged=episodes, problems_used=self.order.used + len(problems))

    def advance(self, batch: Batch) -> None:
        self.order.advance(batch)

    def state(self) -> State:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)


def check_demonstrations(config: TrainConfig, task: Task) -> None:
    """Raises a ValueError if the task has nothing to imitate."""
    if task.make_env:
        next(played(config, [(task.make_env, problem) for problem in task.held_out], NEEDED_BY))
    else:
        for problem in task.problems:
            _answer(problem)


def as_episodes(config: TrainConfig, learner: Learner, lessons: Iterator[list[Exchange]]) -> list[Trajectory]:
    """The first rank plays them for all: an environment may do otherwise in another process."""
    chat_format = ChatFormat.of(learner.tokenizer, config.chat_template)
    context = context_length(learner.model, learner.tokenizer)
    return learner.ranks.first(lambda: [fitted(lesson, chat_format, context) for lesson in lessons])


def _answer(problem: Problem) -> str:
    if (answer := problem.columns.get("answer")) is None:
        raise ValueError(f"{NEEDED_BY} needs answers, and {problem.source} has none")
    return str(answer[0] if isinstance(answer, list | tuple) else answer)


def played(
    config: TrainConfig, lessons: Sequence[tuple[MakeEnv, Problem]], needed_by: str
) -> Iterator[list[Exchange]]:
    """Yields the scripted player's episodes, without those in which the environment failed or hung."""
    makers = {id(make_env): make_env for make_env, _ in lessons}
    inline = {key: runs_inline(make_env, config.env_timeout) for key, make_env in makers.items()}
    lost: list[str] = []
    for index, (make_env, problem) in enumerate(lessons):
        call = attempt if inline[id(make_env)] else functools.partial(within, config.env_timeout)
        advance = functools.partial(next, demonstrate(make_env, problem, config.max_turns), None)
        episode = []
        while (outcome := call(advance)).value:
            episode.append(outcome.value)
        if isinstance(outcome.error, NotImplementedError):
            raise ValueError(f"{needed_by} needs a scripted player, but {outcome.error}")
        if outcome.error is None:
            yield episode
            continue
        lost.append(describe(outcome.error))
        if len(lost) == index + 1 == min(len(lessons), HOPELESS):
            raise ValueError(f"the environment failed in {len(lost)} demonstrations in a row: {lost[0]}")
    if lost:
        warnings.warn(f"fastrl: a demonstration was lost to {lost[0]}", RuntimeWarning, stacklevel=1)


def fitted(episode: list[Exchange], chat_format: ChatFormat, context: int) -> Trajectory:
    """As in a rollout, a full context ends the episode."""
    whole = recited(episode, chat_format)
    for number, turn in enumerate(whole.turns):
        length = turn.end - max((start for start in whole.branches if start <= turn.start), default=0)
        if length > context:
            if not number:
                raise ValueError(
                    f"a demonstration's first turn has {length} tokens; the model takes {context}"
                )
            return recited(episode[:number], chat_format)
    return whole
