"""A whole run of any kind of training, with its folder."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastrl.train import checkpoints, run_folder
from fastrl.train.alarms import Alarms
from fastrl.train.base_loop import Assessment, BaseLoop
from fastrl.train.config_files import read_config
from fastrl.train.distributed import require_one_process
from fastrl.train.memory import recycling_memory
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder
from fastrl.train.settings.base import RunSettings
from fastrl.train.sinks import Sinks
from fastrl.train.stopping import Interrupts, rescue, whole_step

FREE_ON_RESUME = {
    *("out", "steps", "save_every", "eval_every", "device", "cache_gib", "micro_batch_tokens"),
    *("reward_timeout", "env_timeout", "env_workers", "fsdp", "tensorboard", "wandb"),
    *("activation_checkpointing", "ray_address", "worker_cpus"),
}


def run_job(
    config: RunSettings,
    build: Callable[[RunFolder, Display], BaseLoop],
    *,
    resume: bool,
    quiet: bool,
    by_flags: bool = True,
    leads_ranks: bool = False,
) -> dict[str, Any]:
    """Runs the loop that `build` makes, and returns the summary. `by_flags`: the command can resume it."""
    if not leads_ranks:
        require_one_process(f"fastrl {config.command}")
    if resume and config.out is None:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    path = run_folder.new_path() if config.out is None else Path(config.out)
    sinks = Sinks(config, path)
    with contextlib.ExitStack() as stack:
        run, display = (
            stack.enter_context(run_folder.claim(path, resume)),
            stack.enter_context(Display(quiet)),
        )
        stack.enter_context(recycling_memory())
        stack.callback(sinks.close)
        start, began = time.perf_counter(), run_folder.is_run(path)
        if began:
            stored = _check_resumable(path, config)
            finished = (path / "model").exists() and (path / "summary.json").is_file()
            if finished and not checkpoints.saved(path):
                return _already_finished(path, stored.steps == config.steps, display, sinks)
        else:  # now, as `build` may store something that a resumed run should find
            run.cut_logs({})
            run.write_config(config)

        display.activity(f"loading {config.model}")
        loop = stack.enter_context(contextlib.closing(build(run, display)))
        for line in [*loop.describe(), f"writing to {path}"]:
            display.say(line)
        if checkpoints.saved(path):
            before = checkpoints.restore(run, loop, display.warn)
            display.say(f"resuming after step {loop.steps_done}")
        else:
            if began:
                display.say("there is no checkpoint: starting again from step 1")
            before = _assess("before", loop, display)
            run.cut_logs({})
        run.write_config(config)

        with Interrupts(lambda: display.activity("finishing this step; Ctrl-C stops at once")) as interrupts:
            try:
                _run_steps(loop, run, before, display, interrupts, sinks)
                display.activity("saving the model")
                checkpoints.export(run, loop)
                after = _assess("after", loop, display)
                summary = loop.compare(before, after) | {"before": before["result"], "after": after["result"]}
                summary |= {
                    "steps": loop.steps_done,
                    "seconds": time.perf_counter() - start,
                    "out": str(path),
                }
                run.write_summary(summary)
            except BaseException as error:
                if loop.steps_done:
                    display.activity("saving the run")
                    error.add_note(rescue(error, run, loop, before, by_flags))
                raise
        sinks.summarise(summary)
        display.end(summary)
    return summary


def _run_steps(
    loop: BaseLoop, run: RunFolder, before: Assessment, display: Display, interrupts: Interrupts, sinks: Sinks
) -> None:
    steps, save_every, eval_every = loop.steps, loop.config.save_every, loop.config.eval_every
    alarms = Alarms(loop.config)
    while loop.steps_done < steps:
        display.activity("training", loop.steps_done, steps)
        samples = loop.sample()
        with interrupts.held():
            skipped = loop.learner.skipped
            with whole_step(loop):
                metrics, trajectories = loop.learn(samples)
            try:
                if loop.learner.skipped > skipped:
                    metrics["skipped_updates"] = loop.learner.skipped - skipped
                display.step(metrics, steps)
                for warning in alarms.check(metrics, trajectories):
                    display.warn(warning)
                if eval_every and loop.steps_done % eval_every == 0:
                    now = _assess(f"step {loop.steps_done}", loop, display)
                    metrics["eval"] = loop.compare(before, now)["eval_after"]
                    metrics |= {f"eval/{name}": value for name, value in now["result"].items()}
            finally:  # the step has happened, whatever becomes of its evaluation
                run.log(metrics, trajectories)
                sinks.log(metrics)
        # A run that has checkpoints ends with one, or resuming it would go back in time.
        last = loop.steps_done == steps and (save_every or checkpoints.saved(run.path))
        if last or (save_every and loop.steps_done % save_every == 0):
            checkpoints.save(run, loop, before)


def _assess(when: str, loop: BaseLoop, display: Display) -> Assessment:
    assessment = loop.assess(display.activity)
    display.evaluation(when, assessment["result"])
    return assessment


def _check_resumable(path: Path, config: RunSettings) -> RunSettings:
    """Returns the config that the run has stored."""
    stored = read_config(type(config), path / "config.toml")
    before, now = stored.model_dump(), config.model_dump()
    free = FREE_ON_RESUME
    if before.get("rollout_workers") and now["rollout_workers"]:  # how many changes nothing; having none does
        free = free | {"rollout_workers"}
    for key in sorted(now.keys() - free):
        if before[key] != now[key]:
            raise ValueError(f"cannot resume {path}: it ran with {key} = {before[key]!r}, not {now[key]!r}")
    return stored


def _already_finished(path: Path, same_length: bool, display: Display, sinks: Sinks) -> dict[str, Any]:
    if not same_length:
        raise ValueError(
            f"{path} has finished and kept no checkpoint: start a new run with --model {path / 'model'}"
        )
    summary: dict[str, Any] = json.loads((path / "summary.json").read_text("utf-8"))
    del summary["format_version"]
    sinks.summarise(summary)
    display.end(summary)
    return summary
