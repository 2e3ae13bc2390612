"""Evaluating a model, as a job of its own and around a training run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastrl.engine import SamplingParams
from fastrl.envs.data.addition import addition_problems
from fastrl.models.loading import load_model
from fastrl.rollout.collector import Collector
from fastrl.rollout.evaluation import summarise
from fastrl.train import run_folder, setup
from fastrl.train.config import EvalConfig
from fastrl.train.config_files import QUICK_START, RECIPES
from fastrl.train.progress import Display
from fastrl.types import Problem, Trajectory

EVAL_BATCH = 1024  # episodes


def evaluate(config: EvalConfig, *, rewards: setup.Rewards = None, quiet: bool = False) -> dict[str, float]:
    """Accuracy, pass@k and lengths on every problem of `config.data`, or on the built-in held-out sums."""
    if config.out is not None:
        if Path(config.out).exists():
            raise FileExistsError(f"{config.out} exists: choose another --out")
        run_folder.check_writable(Path(config.out).parent)
    if config.data is None:
        recipe = RECIPES[QUICK_START]
        problems = addition_problems(config.limit or recipe["eval_size"])[1]
        if "max_tokens" not in config.model_fields_set:  # as the quick start evaluates
            config = config.model_copy(update={"max_tokens": recipe["max_tokens"]})
    else:
        problems = setup.file_problems(config, config.data)[: config.limit]
    scorer = setup.make_scorer(config, rewards, problems[0])
    with Display(quiet) as display:
        display.activity(f"loading {config.model}")
        collector = setup.make_collector(config, load_model(config.model, "auto"), scorer)
        for problem in problems:
            collector.encode(problem)
        params = setup.sampling_params(config, config.samples, config.temperature)
        trajectories = episodes(collector, problems, params, display)
    if config.out is not None:
        run_folder.append_lines(Path(config.out), map(run_folder.episode, trajectories))
    return summarise(trajectories)


def episodes(
    collector: Collector, problems: Sequence[Problem], params: SamplingParams, display: Display
) -> list[Trajectory]:
    trajectories = []
    batch = max(1, EVAL_BATCH // params.n)
    for first in range(0, len(problems), batch):
        display.activity("evaluating", first, len(problems))
        rollout = collector.collect(problems[first : first + batch], params)
        trajectories += [replace(t, group=first + t.group) for t in rollout.trajectories]
    return trajectories
