"""Whole jobs: a training run with its folder, and an evaluation."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastrl.engine import SamplingParams
from fastrl.envs.addition import addition_problems
from fastrl.models.loading import load_model, save_model
from fastrl.rollout.collector import Collector
from fastrl.rollout.evaluation import summarise
from fastrl.train import checkpoints, setup
from fastrl.train.config import EvalConfig, TrainConfig
from fastrl.train.config_files import load_config
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder, append_lines, episode, unused_path
from fastrl.types import Problem, Trajectory

FREE_ON_RESUME = {"out", "steps", "save_every", "device", "cache_gib", "micro_batch_tokens", "reward_timeout"}
EVAL_BATCH = 1024  # episodes


def train(
    config: TrainConfig, *, rewards: setup.Rewards = None, resume: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Runs the job and returns its summary. `rewards` replace the functions that the config names."""
    path = _resumable_path(config) if resume else unused_path(config.out)
    problems, held_out = setup.split_problems(config)
    scorer = setup.make_scorer(config, rewards)
    with Display(quiet) as display, setup.recycling_memory():
        start = time.perf_counter()
        display.activity(f"loading {config.model}")
        loop = setup.make_loop(config, problems, scorer)
        collector, engine = loop.collector, loop.collector.engine
        for problem in (*problems, *held_out):  # a prompt that is too long should not surface hours in
            collector.encode(problem)
        display.begin(config, engine, len(problems), len(held_out), path)

        def assess(when: str) -> dict[str, Any]:
            params = setup.sampling_params(config, config.eval_samples, config.eval_temperature)
            result = summarise(_episodes(collector, held_out, params, display)) if held_out else {}
            display.evaluation(when, result)
            return {f"eval_{when}": result.get("score"), when: result}

        if resume and (saved := checkpoints.saved(path)):
            run = RunFolder(path)
            summary = checkpoints.restore(saved[-1], run, loop)
        else:
            summary = assess("before")
            run = RunFolder(path)
            run.cut_logs({})
        run.write_config(config)

        while loop.steps_done < config.steps:
            display.activity("training", loop.steps_done, config.steps)
            metrics, trajectories = loop.step()
            run.log(metrics, trajectories)
            display.step(metrics, config.steps)
            if config.save_every and (
                loop.steps_done % config.save_every == 0 or loop.steps_done == config.steps
            ):
                checkpoints.save(run, loop, summary)

        display.activity("saving the model")
        run.replace("model", lambda folder: save_model(loop.learner.model, engine.tokenizer, folder))
        summary |= assess("after")
        summary |= {"steps": loop.steps_done, "seconds": time.perf_counter() - start, "out": str(path)}
        run.write_summary(summary)
        display.end(summary)
    return summary


def _resumable_path(config: TrainConfig) -> Path:
    if config.out is None:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    path = Path(config.out)
    if not (path / "config.toml").is_file():
        return unused_path(config.out)  # it never began, so that one command can both start and restart a job
    before, now = load_config(path / "config.toml").model_dump(), config.model_dump()
    for key in sorted(now.keys() - FREE_ON_RESUME):
        if before[key] != now[key]:
            raise ValueError(f"cannot resume {path}: it ran with {key} = {before[key]!r}, not {now[key]!r}")
    if (path / "model").exists() and not checkpoints.saved(path):
        raise ValueError(
            f"{path} has finished and kept no checkpoint: start a new run with --model {path / 'model'}"
        )
    return path


def evaluate(config: EvalConfig, *, rewards: setup.Rewards = None, quiet: bool = False) -> dict[str, float]:
    """Accuracy, pass@k and lengths on every problem of `config.data`, or on the built-in held-out sums."""
    if config.out is not None:
        if Path(config.out).exists():
            raise FileExistsError(f"{config.out} exists: choose another --out")
        Path(config.out).parent.mkdir(parents=True, exist_ok=True)
    if config.data is None:
        problems = addition_problems(config.limit or 200, config.seed)[1]
    else:
        problems = setup.file_problems(config, config.data)[: config.limit]
    scorer = setup.make_scorer(config, rewards)
    with Display(quiet) as display:
        display.activity(f"loading {config.model}")
        collector = setup.make_collector(config, load_model(config.model, "auto"), scorer)
        for problem in problems:
            collector.encode(problem)
        params = setup.sampling_params(config, config.samples, config.temperature)
        trajectories = _episodes(collector, problems, params, display)
    if config.out is not None:
        append_lines(Path(config.out), map(episode, trajectories))
    return summarise(trajectories)


def _episodes(
    collector: Collector, problems: Sequence[Problem], params: SamplingParams, display: Display
) -> list[Trajectory]:
    trajectories = []
    batch = max(1, EVAL_BATCH // params.n)
    for first in range(0, len(problems), batch):
        display.activity("evaluating", first, len(problems))
        rollout = collector.collect(problems[first : first + batch], params)
        trajectories += [replace(t, group=first + t.group) for t in rollout.trajectories]
    return trajectories
