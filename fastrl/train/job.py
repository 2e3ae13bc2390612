"""A whole training run, with its folder."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrl.rollout.evaluation import problem_rewards, summarise, win_rate
from fastrl.train import checkpoints, run_folder, setup
from fastrl.train.config import TrainConfig
from fastrl.train.config_files import load_config
from fastrl.train.evaluation import episodes
from fastrl.train.loop import Loop
from fastrl.train.memory import recycling_memory
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder
from fastrl.train.stopping import Interrupts, rescue
from fastrl.types import Problem

FREE_ON_RESUME = {"out", "steps", "save_every", "device", "cache_gib", "micro_batch_tokens", "reward_timeout"}


def train(
    config: TrainConfig, *, rewards: setup.Rewards = None, resume: bool = False, quiet: bool = False
) -> dict[str, Any]:
    """Runs the job and returns its summary. `rewards` replace the functions that the config names.

    Whatever stops it after the first step, the run is saved, and a note on the exception says where.
    """
    if not isinstance(config, TrainConfig):
        raise TypeError(
            f"config must be a TrainConfig, not {config!r:.80}; load_config reads a recipe or a file"
        )
    if resume and config.out is None:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    path = run_folder.new_path() if config.out is None else Path(config.out)
    with run_folder.claim(path, resume) as run, Display(quiet) as display, recycling_memory():
        start = time.perf_counter()
        problems, held_out = setup.split_problems(config)
        scorer = setup.make_scorer(config, rewards, problems[0])
        if rewards:  # or the stored config would claim, and later resume with, another reward
            config = config.model_copy(
                update={"reward": tuple(f"{n} (from Python)" for n in scorer.functions)}
            )
        if run_folder.is_run(path):
            _check_resumable(path, config)
            if (path / "model").exists() and not checkpoints.saved(path):
                return _already_finished(path, config, display)

        display.activity(f"loading {config.model}")
        loop = setup.make_loop(config, problems, scorer)
        for problem in (*problems, *held_out):  # a prompt that is too long should not surface hours in
            loop.collector.encode(problem)
        display.begin(config, loop.collector.engine, len(problems), len(held_out), path)

        if saved := checkpoints.saved(path):
            before = checkpoints.restore(saved[-1], run, loop)
            display.say(f"resuming after step {loop.steps_done}")
        else:
            if run_folder.is_run(path):
                display.say("there is no checkpoint: starting again from step 1")
            before = _assess("before", loop, held_out, display)
            run.cut_logs({})
        run.write_config(config)

        with Interrupts(lambda: display.activity("finishing this step; Ctrl-C stops at once")) as interrupts:
            try:
                _run_steps(loop, run, before, display, interrupts)
                display.activity("saving the model")
                run.write_model(loop.learner.model, loop.collector.engine.tokenizer)
                after = _assess("after", loop, held_out, display)
            except BaseException as error:
                if loop.steps_done:
                    display.activity("saving the run")
                    error.add_note(rescue(error, run, loop, before, by_flags=not rewards))
                raise
        summary = _compare(before, after)
        summary |= {"steps": loop.steps_done, "seconds": time.perf_counter() - start, "out": str(path)}
        run.write_summary(summary)
        display.end(summary)
    return summary


def _run_steps(
    loop: Loop, run: RunFolder, before: dict[str, Any], display: Display, interrupts: Interrupts
) -> None:
    steps, save_every = loop.config.steps, loop.config.save_every
    while loop.steps_done < steps:
        display.activity("training", loop.steps_done, steps)
        samples = loop.sample()
        with interrupts.held():
            metrics, trajectories = loop.learn(samples)
            run.log(metrics, trajectories)
            display.step(metrics, steps)
        # A run that has checkpoints ends with one, or resuming it would go back in time.
        last = loop.steps_done == steps and (save_every or checkpoints.saved(run.path))
        if last or (save_every and loop.steps_done % save_every == 0):
            checkpoints.save(run, loop, before)


def _assess(when: str, loop: Loop, held_out: Sequence[Problem], display: Display) -> dict[str, Any]:
    params = setup.sampling_params(loop.config, loop.config.eval_samples, loop.config.eval_temperature)
    trajectories = episodes(loop.collector, held_out, params, display)
    result = summarise(trajectories) if held_out else {}
    display.evaluation(when, result)
    return {"result": result, "rewards": problem_rewards(trajectories)}


def _compare(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Two figures from 0 to 1. A reward on another scale has no score, but it does have a win rate."""
    old, new = before["result"], after["result"]
    figures: tuple[str | None, float | None, float | None] = (None, None, None)
    if "score" in old and "score" in new:
        figures = ("score", old["score"], new["score"])
    elif old:
        figures = ("win_rate", 0.5, win_rate(before["rewards"], after["rewards"]))
    names = ("eval_metric", "eval_before", "eval_after")
    return dict(zip(names, figures, strict=True)) | {"before": old, "after": new}


def _check_resumable(path: Path, config: TrainConfig) -> None:
    before, now = load_config(path / "config.toml").model_dump(), config.model_dump()
    for key in sorted(now.keys() - FREE_ON_RESUME):
        if before[key] != now[key]:
            raise ValueError(f"cannot resume {path}: it ran with {key} = {before[key]!r}, not {now[key]!r}")


def _already_finished(path: Path, config: TrainConfig, display: Display) -> dict[str, Any]:
    file = path / "summary.json"
    summary: dict[str, Any] = json.loads(file.read_text("utf-8")) if file.is_file() else {}
    if summary.get("steps") != config.steps:
        raise ValueError(
            f"{path} has finished and kept no checkpoint: start a new run with --model {path / 'model'}"
        )
    del summary["format_version"]
    display.end(summary)
    return summary
