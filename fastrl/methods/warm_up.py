"""A supervised stage on an environment's scripted player, so that RL has something to start from."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastrl.config.run import RunSettings
from fastrl.config.train import TrainConfig
from fastrl.learner import Learner, Workload, losses
from fastrl.methods.imitation import as_episodes, played
from fastrl.models.scratch import scratch_model, scratch_shape, scratch_tokenizer
from fastrl.rollout.demonstrations import Exchange
from fastrl.run import atomic
from fastrl.run.folder import WARMED_UP, WARMING_UP
from fastrl.run.inputs import checksum
from fastrl.run.run import Run
from fastrl.train import setup
from fastrl.train.job import run_job
from fastrl.train.loop import Loop
from fastrl.train.parts import Batch, Evaluator, Metrics, Minimize, Source, State
from fastrl.train.rollouts import seeded
from fastrl.train.tasks import Task

TOKENIZER_EPISODES = 256  # of each task


def warmed_up(config: TrainConfig, tasks: Sequence[Task], run: Run) -> TrainConfig:
    """Returns `config` with the model that RL starts from, which is made once and kept in the run folder."""
    if not config.sft_steps:
        return config
    if not all(task.make_env for task in tasks):
        raise ValueError("sft_steps imitates an environment's player; for a file, run `fastrl sft` first")
    if not run.has(WARMED_UP):
        for task in () if scratch_shape(config.model) else tasks:
            setup.check_ahead(config, task)
        _train(config, tasks, run)
    run.ranks.first(lambda: atomic.discard(run.path / WARMING_UP))
    return config.model_copy(update={"model": str(run.path / WARMED_UP)})


class _Stage(RunSettings):
    command = "warm-up"


def _train(config: TrainConfig, tasks: Sequence[Task], run: Run) -> None:
    """It is a run of its own in the run's folder, so that it is saved and resumed as any other."""
    steps, folder = config.sft_steps, run.path / WARMING_UP

    def show(metrics: Metrics) -> None:
        run.display.activity("warming up", metrics["step"], steps)
        if metrics["step"] % max(1, steps // 5) == 0:
            run.display.say(f"warm-up {metrics['step']}/{steps}  loss {metrics['loss']:.4f}")

    def build(*_: object) -> Loop:
        return _loop(config, tasks, run)

    def keep_the_model() -> None:
        (folder / "model").rename(run.path / WARMED_UP)
        atomic.sync(run.path)

    shared = config.model_dump(include={"model", "save_every", "keep_checkpoints"})
    stage = _Stage(out=str(folder), steps=steps, **shared)
    run_job(stage, run.ranks, build, resume=True, quiet=True, callbacks=[show], stage_of=run)
    run.ranks.first(keep_the_model)


@dataclass
class ScriptedPlay(Source):
    config: TrainConfig
    tasks: Sequence[Task]
    learner: Learner

    def sample(self, step: int) -> Batch:
        lessons = _demonstrations(self.config, self.tasks, f"step {step}", self.config.sft_episodes)
        episodes, ranks = as_episodes(self.config, self.learner, lessons), self.learner.ranks.size
        # A group goes to one rank, where what its episodes have in common is computed once.
        return Batch([replace(episode, group=index % ranks) for index, episode in enumerate(episodes)])

    def state(self) -> State:
        """A new model's words are learnt anew on resuming, from an environment that may not repeat itself."""
        assert self.learner.tokenizer is not None
        return {"words": checksum(sorted(self.learner.tokenizer.get_vocab().items()))}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["words"] != self.state()["words"]:
            raise ValueError("the tokenizer has changed since; remove that folder to warm up again")


def _loop(config: TrainConfig, tasks: Sequence[Task], run: Run) -> Loop:
    if shape := scratch_shape(config.model):
        tokenizer = setup.configured(
            config, scratch_tokenizer(run.ranks.first(lambda: _texts(config, tasks)))
        )
        # A new model is trained in full: it has nothing yet to adapt.
        options: dict[str, Any] = setup.learner_options(config) | {"lora_rank": 0, "lora_targets": ()}
        model, usual_rate = scratch_model(*shape, tokenizer, config.seed), 3e-3
        learner = Learner(model, tokenizer, workload=Workload(prompts=0), **options)
    else:
        learner, usual_rate = setup.load_learner(config), 3e-5
    steps, peak = config.sft_steps, config.sft_learning_rate or usual_rate

    def schedule(step: int) -> float:
        """Rises over the first twentieth of the steps, and falls to nothing over the last third."""
        return min(20 * (step + 1) / steps, 1.0, 3 * (1 - step / steps)) * peak

    loss = Minimize(learner, losses.supervised_loss)
    return Loop(learner, ScriptedPlay(config, tasks, learner), loss, Evaluator(), steps, schedule)


def _demonstrations(
    config: TrainConfig, tasks: Sequence[Task], key: str, count: int
) -> Iterator[list[Exchange]]:
    """Plays each task in turn, on training problems that depend on `key` and the run's seed alone."""
    lessons = []
    for index in range(count):
        task, name = tasks[index % len(tasks)], f"{config.seed} {key} {index}"
        assert task.make_env is not None
        lessons.append((task.make_env, seeded(random.Random(name).choice(task.problems), f"seed of {name}")))
    return played(config, lessons, "sft_steps")


def _texts(config: TrainConfig, tasks: Sequence[Task]) -> list[str]:
    """Returns what a new tokenizer learns its words from."""
    texts = []
    for episode in _demonstrations(config, tasks, "words", TOKENIZER_EPISODES * len(tasks)):
        context, _, reply = episode[-1]
        texts += [reply, *([context] if isinstance(context, str) else (m["content"] for m in context))]
    return texts
