"""`train`, `sft`, `reward` and `dpo`: each chooses the parts of a loop by its config, and runs it."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrl.algorithms import Algorithm, load_algorithm
from fastrl.config.base import FROM_PYTHON
from fastrl.config.offline import DpoConfig, OfflineSettings, RewardConfig, SftConfig
from fastrl.config.train import TrainConfig
from fastrl.config.unused import warn_of_unused
from fastrl.methods import judged, rlhf
from fastrl.methods.continual import sequence, transfer
from fastrl.methods.distillation import with_teacher_kl
from fastrl.methods.sea.loop import sea_loop
from fastrl.methods.warm_up import warmed_up
from fastrl.rollout.episode import MakeEnv
from fastrl.run.checkpoints import Checkpoint
from fastrl.run.display import Display
from fastrl.run.inputs import pin
from fastrl.run.run import Run, as_begun, joined_ranks
from fastrl.train import offline, remote, setup, tasks
from fastrl.train.job import Callback, Steps, run_job, wanted_by

NEXT = {
    "sft": "fastrl reward --model {model} --data PAIRS, or fastrl dpo with the same flags",
    "reward": "fastrl train --algorithm ppo --reward model:{model} --model POLICY --data PROMPTS",
    "dpo": "fastrl eval --model {model} --data PROBLEMS, or fastrl train with the same flags",
}


def train(
    config: TrainConfig,
    *,
    rewards: tasks.Rewards = None,
    env: MakeEnv | None = None,
    agent: tasks.Agent | None = None,
    judge: judged.GivenJudge = None,
    algorithm: Algorithm | str | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Improves a model by reinforcement learning, and returns the run's summary.

    `rewards`, `env`, `agent`, `judge` and `algorithm` replace those of the config. After each step, every
    callback is called with its metrics, and with `episodes` and `learner` if it has parameters of those
    names. One that returns True ends the run there.

    Whatever stops it after the first step, the run is saved, and a note on the exception says where.
    """
    _check(config, TrainConfig, callbacks, "; load_config reads a recipe or a file")
    by_flags = not (rewards or env or agent or judge or isinstance(algorithm, Algorithm))
    if (config.tasks or config.reward_pairs) and (rewards or env or agent):
        raise ValueError(
            "agent=, rewards= and env= cannot replace those of tasks, nor the model of reward_pairs"
        )
    config, chosen = _with_algorithm(config, algorithm)
    config = judged.naming(config, judge)
    workers = remote.preparing(rewards, env, agent) if config.rollout_workers else None

    with joined_ranks(config) as ranks, contextlib.ExitStack() as stack:
        config = as_begun(config, resume, ranks)
        if config.tasks:
            stages = sequence.checked_stages(config, chosen)
        elif config.reward_pairs:
            task = rlhf.checked_task(config)
        else:
            config = tasks.naming(config, env, agent)
            task = tasks.make_task(config, rewards, env, agent)
            if rewards and task.scorer:  # or the stored config would claim, and resume with, another reward
                names = tuple(name + FROM_PYTHON for name in task.scorer.functions)
                config = config.model_copy(update={"reward": names})
        warn_of_unused(config)
        oracle = stack.enter_context(judged.opened(config, judge, ranks)) if config.judge else None

        def build(run: Run, checkpoint: Checkpoint | None) -> Steps:
            if config.tasks:
                return sequence.TaskSequence(config, stages, run, checkpoint)
            run.display.say(tasks.describe(config, task))
            if oracle:
                oracle.default_file = run.path / "labels.jsonl"
            if oracle and config.reward_pairs:
                return rlhf.rlhf_loop(config, task, chosen, oracle, run)
            pin(run, tasks.inputs(config, task))
            start = warmed_up(config, [task], run)
            if oracle and config.algorithm == "sea":
                return sea_loop(start, task, oracle)
            loop = setup.rl_loop(start, task, chosen)
            if workers:
                loop = remote.with_workers(loop, start, task, workers, run.resources)
            return judged.with_judge(loop, start, oracle) if oracle else with_teacher_kl(loop)

        summary = run_job(
            config, ranks, build, resume=resume, quiet=quiet, callbacks=callbacks, by_flags=by_flags
        )
    if "stages" in summary:
        Display(quiet or ranks.rank > 0).say(transfer.as_text(summary))
    return summary


def sft(
    config: SftConfig, *, callbacks: Sequence[Callback] = (), resume: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Fine-tunes a model on demonstrations, and returns the run's summary."""
    return _from_a_file(config, SftConfig, callbacks, resume, quiet)


def reward(
    config: RewardConfig, *, callbacks: Sequence[Callback] = (), resume: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Trains a reward model on preferences, and returns the run's summary."""
    return _from_a_file(config, RewardConfig, callbacks, resume, quiet)


def dpo(
    config: DpoConfig, *, callbacks: Sequence[Callback] = (), resume: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Trains a model on preferences directly, and returns the run's summary."""
    return _from_a_file(config, DpoConfig, callbacks, resume, quiet)


def _from_a_file(
    config: OfflineSettings, kind: type, callbacks: Sequence[Callback], resume: bool, quiet: bool
) -> dict[str, Any]:
    _check(config, kind, callbacks)
    with joined_ranks(config) as ranks:
        config = as_begun(config, resume, ranks)
        warn_of_unused(config)
        make = offline.LOOPS[config.command]
        summary = run_job(
            config, ranks, lambda *_: make(config), resume=resume, quiet=quiet, callbacks=callbacks
        )
    model = shlex.quote(str(Path(summary["out"], "model")))
    Display(quiet or ranks.rank > 0).say(f"next: {NEXT[config.command].format(model=model)}")
    return summary


def _check(config: object, kind: type, callbacks: Sequence[Callback], advice: str = "") -> None:
    if not isinstance(config, kind):
        raise TypeError(f"config must be a {kind.__name__}, not {config!r:.80}{advice}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions of a step's metrics, not {callbacks!r:.80}")
    for callback in callbacks:
        wanted_by(callback)


def _with_algorithm(
    config: TrainConfig, given: Algorithm | str | None
) -> tuple[TrainConfig, Algorithm | None]:
    """The config names an algorithm that was given in Python, so that it cannot resume with another."""
    if isinstance(given, Algorithm):
        name = getattr(given.advantages, "__name__", "algorithm") + FROM_PYTHON
        config = config.but(algorithm=name)
    elif isinstance(given, str):
        config, given = config.but(algorithm=given), None
    elif given is not None:
        raise TypeError(f"algorithm must be an Algorithm or its name, not {given!r:.80}")
    elif config.algorithm.endswith(FROM_PYTHON):
        raise ValueError(f"the algorithm {config.algorithm} must be passed as algorithm= in Python")
    if config.algorithm == "sea":
        return config, None
    algorithm = given or load_algorithm(config.algorithm)
    config.check_algorithm(algorithm)
    return config, algorithm
