"""From a config's `tasks` to stages, each with whole settings and problems of its own."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastrl.engine import Engine
from fastrl.envs.data.problems import hold_out
from fastrl.rollout import evaluation
from fastrl.rollout.arena import Limits
from fastrl.rollout.collector import Collector
from fastrl.train import setup, tasks
from fastrl.train.config import TrainConfig
from fastrl.train.settings.sampling import as_options
from fastrl.types import Problem, Trajectory

OF_THE_RUN = {
    *("judge", "labels", "reward_pairs", "rollout_workers", "fsdp"),
    *("model", "seed", "device", "out", "tasks", "save_every", "eval_every"),
    *("sft_steps", "sft_episodes", "sft_learning_rate", "dtype", "cache_gib", "tensorboard", "wandb"),
}


class Stage(NamedTuple):
    name: str
    config: TrainConfig
    task: tasks.Task
    validation: Sequence[Problem]

    def collector(self, engine: Engine) -> Collector:
        config, task = self.config, self.task
        limits = Limits(config.max_turns, config.env_timeout, config.env_workers)
        return Collector(
            engine, task.scorer, config.chat_template, config.system_prompt, task.make_env, limits
        )

    def episodes(
        self, engine: Engine, problems: Sequence[Problem], activity: Callable[[str, int, int], None]
    ) -> list[Trajectory]:
        config = self.config
        params = evaluation.sampling(
            setup.sampling_params(config), config.eval_samples, config.eval_temperature
        )
        return evaluation.episodes(self.collector(engine), problems, params, activity)


def model_folder(index: int) -> str:
    """Where in the run folder the model after this stage is kept."""
    return f"stages/{index + 1}"


def make_stages(config: TrainConfig) -> list[Stage]:
    """A fault in the last task fails here, before the first is trained."""
    stages: list[Stage] = []
    for number, table in enumerate(config.tasks, 1):
        try:
            stage = _stage(config, table)
        except ValueError as error:
            raise ValueError(f"task {number}: {error}") from error
        name = stage.name
        while name in [earlier.name for earlier in stages]:
            name += f"-{number}"
        stages.append(stage._replace(name=name))
    return stages


def _stage(run: TrainConfig, table: Mapping[str, Any]) -> Stage:
    own = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(own) < len(table):
        raise ValueError("a setting is given twice")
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
    if not config.eval_size:
        raise ValueError("every task is scored after every stage, so eval_size cannot be 0")
    return Stage(name, config, *_with_validation(config, tasks.make_task(config)))


def _inherited(run: TrainConfig, own: dict[str, Any]) -> dict[str, Any]:
    settings = run.model_dump() | own
    if settings["env"] != run.env:
        settings["env_args"] = own.get("env_args", {})
        if "reward" not in own and run.reward == TrainConfig.model_fields["reward"].default:
            del settings["reward"]  # an environment pays for itself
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
    if task.make_env:
        validation = tasks.with_held_out_seeds([*task.held_out, *validation])[len(task.held_out) :]
    return task, validation
