"""From a config's `tasks` to stages, each with whole settings and problems of its own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastrl.algorithms import Algorithm, load_algorithm
from fastrl.config.base import as_options, traits
from fastrl.config.train import TrainConfig
from fastrl.data.problems import hold_out
from fastrl.train import tasks
from fastrl.types import Problem

OF_THE_RUN = {name for name in TrainConfig.model_fields if traits(TrainConfig, name).whole_run}


class Stage(NamedTuple):
    name: str
    config: TrainConfig
    task: tasks.Task
    validation: Sequence[Problem]
    algorithm: Algorithm


def make_stages(config: TrainConfig, algorithm: Algorithm | None = None) -> list[Stage]:
    """`algorithm` is the run's, for the tasks that name none of their own."""
    stages: list[Stage] = []
    for number, table in enumerate(config.tasks, 1):
        try:
            stage = _stage(config, table, algorithm)
        except ValueError as error:
            raise ValueError(f"task {number}: {error}") from error
        name = stage.name
        while name in [earlier.name for earlier in stages]:
            name += f"-{number}"
        stages.append(stage._replace(name=name))
    return stages


def _stage(run: TrainConfig, table: Mapping[str, Any], algorithm: Algorithm | None) -> Stage:
    own = dict(table)
    if shared := sorted(own.keys() & OF_THE_RUN):
        raise ValueError(f"{shared[0]} is the same for all tasks: set it above the first [[tasks]]")
    name = own.pop("name", None)
    config = TrainConfig(**_inherited(run, own))
    if config.algorithm in ("sea", "mtpo"):
        raise ValueError(f"{config.algorithm} learns from a judge, which a sequence of tasks cannot have")
    if name is None:
        name = Path(config.data).stem if config.data else re.split("[:/]", config.env or "sums")[-1]
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ValueError(f"name must be a line of text, not {name!r:.80}")
    if not (config.eval_size or config.eval_data):
        raise ValueError("every task is scored after every stage, so eval_size cannot be 0")
    if algorithm is None or config.algorithm != run.algorithm:
        algorithm = load_algorithm(config.algorithm)
    config.check_algorithm(algorithm)
    return Stage(name, config, *_with_validation(config, tasks.make_task(config)), algorithm)


def _inherited(run: TrainConfig, own: dict[str, Any]) -> dict[str, Any]:
    settings = dict(run) | own
    if (settings["env"], settings["agent"]) != (run.env, run.agent):
        settings["env_args"] = own.get("env_args", {})
        if "reward" not in own and run.reward == TrainConfig.model_fields["reward"].default:
            del settings["reward"]  # an environment or an agent pays for itself
    elif isinstance(options := as_options(own.get("env_args")), dict):
        settings["env_args"] = run.env_args | options
    return settings


def _with_validation(config: TrainConfig, task: tasks.Task) -> tuple[tasks.Task, Sequence[Problem]]:
    """The held-out problems are the same with validation problems as without."""
    if not config.validation_size:
        return task, []
    validation = [Problem("")] * config.validation_size
    if task.problems[0].prompt:
        problems, validation = hold_out(task.problems, config.validation_size, config.seed)
        task = task._replace(problems=problems)
    if task.has_turns:
        validation = tasks.with_held_out_seeds([*task.held_out, *validation])[len(task.held_out) :]
    return task, validation
