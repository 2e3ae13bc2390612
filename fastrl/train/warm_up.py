"""Supervised steps on an environment's scripted player, so that RL has something to start from."""

import functools
import random
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fastrl.models.loading import (
    Model,
    Tokenizer,
    context_length,
    load_model,
    require_tokenizer,
    resolve_device,
    save_model,
)
from fastrl.models.scratch import scratch_model, scratch_shape, scratch_tokenizer
from fastrl.rollout.chat_format import ChatFormat
from fastrl.rollout.demonstrations import Exchange, demonstrate, recited
from fastrl.rollout.episode import MakeEnv, describe, runs_inline
from fastrl.rollout.workers import attempt, within
from fastrl.train.config import TrainConfig
from fastrl.train.loop import seeded
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder
from fastrl.train.supervised import SupervisedLearner
from fastrl.train.tasks import Task
from fastrl.types import Problem, Trajectory

FOLDER = "start"
TOKENIZER_EPISODES = 256  # of each task
HOPELESS = 8  # if a batch begins with this many lost episodes, the environment is taken to be broken


def warmed_up(config: TrainConfig, tasks: Sequence[Task], run: RunFolder, display: Display) -> TrainConfig:
    """`config`, with the model that RL starts from. It is kept in the run folder, and made only once."""
    if not config.sft_steps:
        return config
    if not all(task.make_env for task in tasks):
        raise ValueError("sft_steps imitates an environment's player; for a file, run `fastrl sft` first")
    if not (run.path / FOLDER).is_dir():
        run.replace(FOLDER, lambda folder: _train(config, tasks, folder, display))
    return config.model_copy(update={"model": str(run.path / FOLDER)})


def demonstrations(
    config: TrainConfig, tasks: Sequence[Task], key: str, count: int
) -> Iterator[list[Exchange]]:
    """Episodes of each task in turn, on training problems that depend on `key` and the run's seed alone."""
    lessons = []
    for index in range(count):
        task, name = tasks[index % len(tasks)], f"{config.seed} {key} {index}"
        assert task.make_env is not None
        lessons.append((task.make_env, seeded(random.Random(name).choice(task.problems), f"seed of {name}")))
    return played(config, lessons, "sft_steps")


def played(
    config: TrainConfig, lessons: Sequence[tuple[MakeEnv, Problem]], needed_by: str
) -> Iterator[list[Exchange]]:
    """The scripted player's episodes, without those in which the environment failed or hung."""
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


def _starting_point(config: TrainConfig, tasks: Sequence[Task]) -> tuple[Model, Tokenizer, float]:
    if not (shape := scratch_shape(config.model)):
        return load_model(config.model, torch.float32), require_tokenizer(config.model), 3e-5
    texts = []
    for episode in demonstrations(config, tasks, "words", TOKENIZER_EPISODES * len(tasks)):
        context, _, reply = episode[-1]
        texts += [reply, *([context] if isinstance(context, str) else (m["content"] for m in context))]
    tokenizer = scratch_tokenizer(texts)
    return scratch_model(*shape, tokenizer, config.seed), tokenizer, 3e-3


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


def _train(config: TrainConfig, tasks: Sequence[Task], folder: Path, display: Display) -> None:
    model, tokenizer, usual_rate = _starting_point(config, tasks)
    chat_format, steps = ChatFormat(tokenizer, config.chat_template), config.sft_steps
    context = context_length(model, tokenizer)
    learner = SupervisedLearner(model.to(resolve_device(config.device)), config)
    for step in range(steps):
        display.activity("warming up", step, steps)
        # Up over the first twentieth of the steps, and down to nothing over the last third.
        share = min(20 * (step + 1) / steps, 1.0, 3 * (1 - step / steps))
        learner.optimizer.param_groups[0]["lr"] = share * (config.sft_learning_rate or usual_rate)
        episodes = demonstrations(config, tasks, f"step {step}", config.sft_episodes)
        metrics = learner.update([fitted(episode, chat_format, context) for episode in episodes])
        if (step + 1) % max(1, steps // 5) == 0:
            display.say(f"warm-up {step + 1}/{steps}  loss {metrics['loss']:.4f}")
    save_model(model, tokenizer, folder)
