"""A loop, run from its first step or its last checkpoint to the end, with a folder around it."""

import contextlib
import inspect
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fastrl.config.run import RunSettings
from fastrl.learner import Learner, RejectedUpdate
from fastrl.parallel import Ranks
from fastrl.run import atomic, checkpoints
from fastrl.run.alarms import Alarms
from fastrl.run.checkpoints import Checkpoint
from fastrl.run.overview import overview
from fastrl.run.room import check_saving
from fastrl.run.run import Run, open_run
from fastrl.run.stopping import SIGNALS
from fastrl.train.parts import Activity, Batch, Evaluation, State

Callback = Callable[..., object]


class Steps(Protocol):
    """What a job runs: a `Loop`, or several in a row."""

    steps_done: int

    @property
    def learner(self) -> Learner: ...
    @property
    def steps(self) -> int: ...
    def describe(self) -> list[str]: ...
    def sample(self) -> Batch: ...
    def learn(self, batch: Batch) -> Batch: ...
    def validate(self, batch: Batch) -> None: ...
    def evaluate(self, activity: Activity) -> Evaluation: ...
    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]: ...
    def finished_weights(self) -> AbstractContextManager[Any]: ...
    def state(self) -> State: ...
    def restore(self, state: Mapping[str, Any]) -> None: ...


def run_job(
    config: RunSettings,
    ranks: Ranks,
    build: Callable[[Run, Checkpoint | None], Steps],
    *,
    resume: bool,
    quiet: bool,
    callbacks: Sequence[Callback] = (),
    by_flags: bool = True,
    stage_of: Run | None = None,
) -> dict[str, Any]:
    """Runs the loop that `build` makes, and returns the summary. `by_flags`: the command can resume it."""
    with open_run(config, ranks, resume, quiet) as run:
        run.go_on = stage_of.go_on if stage_of else _how_to_resume(run, by_flags)
        checkpoint = ranks.first(lambda: checkpoints.newest_sound(run.path))
        if run.stored and not checkpoint and (summary := run.summary()):
            if all(getattr(run.stored, n, 1) == getattr(config, n, 1) for n in ("steps", "epochs")):
                run.announce(summary)
                return summary
            if not run.has(checkpoints.FINAL):
                advice = f"start a new run with --model {run.path / 'model'}"
                raise ValueError(f"{run.path} has finished and kept no checkpoint: {advice}")
        if not checkpoint and run.has(checkpoints.FINAL) and run.has("model"):
            checkpoint = checkpoints.verified(run.path / checkpoints.FINAL)
        run.display.activity(f"loading {config.model}")
        job = Job(run, build(run, checkpoint), callbacks)
        job.begin(checkpoint)
        try:
            with ranks.together():
                job.train()
                summary = job.finish()
        except BaseException as error:
            with SIGNALS.held(lambda: None):
                if job.loop.steps_done:
                    error.add_note(job.rescue(error))
            raise
        run.announce(summary)
        return summary


def wanted_by(callback: Callback) -> list[str]:
    """Returns what it takes besides the metrics. A TypeError says why it could not be called."""
    try:
        signature = inspect.signature(callback)
    except ValueError:  # some built-in methods have none
        return []
    name = getattr(callback, "__name__", type(callback).__name__)
    if inspect.iscoroutinefunction(callback):
        raise TypeError(f"callback {name} is async, and would never be awaited: make it a plain function")
    wanted = [key for key in list(signature.parameters)[1:] if key in ("episodes", "learner")]
    try:
        signature.bind("metrics", **dict.fromkeys(wanted))
    except TypeError as error:
        raise TypeError(
            f"callback {name} must take a step's metrics, and may also take episodes and learner: {error}"
        ) from None
    return wanted


def _how_to_resume(run: Run, by_flags: bool) -> str:
    if by_flags:
        return f"To go on: fastrl {run.config.command} --out {shlex.quote(str(run.path))} --resume"
    return f"To go on: call {run.config.command}() again with out={str(run.path)!r} and resume=True"


@dataclass
class Job:
    run: Run
    loop: Steps
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        self.before: Evaluation = {}  # of the starting model
        self.latest: tuple[int, Evaluation] | None = None  # with the step that it followed
        self.best: dict[str, Any] = {}
        self.half_done = False  # a step has failed after changing the weights, which then belong to no step

    def begin(self, checkpoint: Checkpoint | None) -> None:
        run, loop, say = self.run, self.loop, self.run.display.say
        for line in [*overview(run.config, loop.learner), *loop.describe(), f"writing to {run.path}"]:
            say(line)
        run.ranks.first(lambda: check_saving(run, loop.learner))
        if checkpoint:
            self._restore(checkpoint)
        else:
            if run.stored:
                say("there is no checkpoint: starting again from step 1")
            self.before = self._evaluate("before")
            run.ranks.first(lambda: run.folder.cut_logs({}))
        run.ranks.first(lambda: run.folder.write_config(run.config))

    def train(self) -> None:
        run, loop, save_every = self.run, self.loop, self.run.config.save_every
        alarms, stop = Alarms(run.config), False
        while loop.steps_done < loop.steps and not stop:
            run.display.activity("training", loop.steps_done, loop.steps)
            batch = loop.sample()
            with SIGNALS.held(lambda: run.display.activity("finishing this step; Ctrl-C stops at once")):
                batch = self._learn(batch)
                try:
                    loop.validate(batch)
                    self._show(batch, alarms)
                    self._evaluate_if_due(batch)
                    stop = self._call_back(batch)
                finally:  # the step has happened, whatever becomes of its evaluation
                    run.log(batch.metrics, batch.logged)
            SIGNALS.check()
            # A run that has checkpoints ends with one, or resuming it would go back in time.
            last = (stop or loop.steps_done == loop.steps) and (save_every or self._has_checkpoints())
            if last or (save_every and loop.steps_done % save_every == 0):
                self._write_checkpoint()

    def finish(self) -> dict[str, Any]:
        run, loop = self.run, self.loop
        run.display.activity("saving the model")
        self.export()
        self._write_final()  # so that a kill in the evaluation costs no more than that
        if self.latest and self.latest[0] == loop.steps_done:
            after = self.latest[1]
        else:
            after = self._evaluate("after")
        summary = loop.compare(self.before, after) | {
            "before": self.before["result"],
            "after": after["result"],
        }
        self._keep_if_best(summary["eval_after"])
        self._write_final()
        seconds = run.ranks.first(lambda: time.perf_counter() - run.started)
        summary |= self.best | {"steps": loop.steps_done, "seconds": seconds, "out": str(run.path)}
        run.ranks.first(lambda: run.folder.write_summary(summary))
        return summary

    def export(self) -> None:
        """Writes the present weights as other programs load them."""
        if self.loop.learner.has_adapter:
            save_model(self.run, self.loop, "adapter", merge=False)
        else:
            self.run.ranks.first(lambda: atomic.discard(self.run.path / "adapter"))  # of an earlier stage
        save_model(self.run, self.loop, "model", self.run.config.save_dtype)

    def rescue(self, error: BaseException) -> str:
        """Saves the run that `error` stopped, and returns a note that says what is where."""
        run, loop, go_on = self.run, self.loop, self.run.go_on
        stopped = f"Stopped after step {loop.steps_done} of {loop.steps}."
        if isinstance(error, FloatingPointError) and not isinstance(error, RejectedUpdate):
            # They are not worth saving, and a checkpoint of this step has them too.
            earlier = [p for p in checkpoints.saved(run.path) if checkpoints.step_of(p) < loop.steps_done]
            where = f" The last checkpoint before this step is {earlier[-1]}." if earlier else ""
            return f"{stopped} The weights have diverged; try a lower learning rate.{where}"
        run.display.activity("saving the run")
        if not self._is_between_steps():
            outcome = "A step was left half done, so the weights are not saved."
        else:
            # The model is a third of a checkpoint, and may fit where that did not.
            no_checkpoint, no_model = self._tried(self._write_checkpoint), self._tried(self.export)
            saved = f"The weights so far are in {run.path / 'model'}."
            if not (no_checkpoint or no_model):
                return f"{stopped} {saved} {go_on}"
            outcome = f"Saving failed: {no_checkpoint or no_model}." + ("" if no_model else f" {saved}")
            if not (no_model or checkpoints.saved(run.path) or self._tried(self._write_final)):
                return f"{stopped} {outcome} {go_on}"
        kept = checkpoints.saved(run.path)
        return f"{stopped} {outcome}" + (f" The last checkpoint is {kept[-1]}. {go_on}" if kept else "")

    def _is_between_steps(self) -> bool:
        own = [(self.half_done, self.loop.steps_done)]
        with contextlib.suppress(ConnectionError):  # the others are gone, and this rank may still save
            own = self.run.ranks.gather(own[0])
        return {*own} == {(False, self.loop.steps_done)}

    def _tried(self, save: Callable[[], None]) -> Exception | None:
        """Returns the failure, as the error that stopped the run is the one to raise."""
        try:
            with contextlib.nullcontext() if self.run.ranks.broken else self.run.ranks.together():
                save()
        except Exception as failure:
            return failure
        return None

    def _write_checkpoint(self) -> None:
        checkpoints.write_checkpoint(self.run, self.loop.learner, self._state())

    def _write_final(self) -> None:
        if not self._has_checkpoints():
            checkpoints.write_final(self.run, self.loop.learner, self._state())

    def _learn(self, batch: Batch) -> Batch:
        loop, learner = self.loop, self.loop.learner
        before, skipped = (learner.updates, loop.steps_done), learner.skipped
        try:
            batch = loop.learn(batch)
        except BaseException:
            self.half_done = (learner.updates, loop.steps_done) != before
            raise
        if learner.skipped > skipped:
            batch.metrics["skipped_updates"] = learner.skipped - skipped
        return batch

    def _show(self, batch: Batch, alarms: Alarms) -> None:
        display, every = self.run.display, getattr(self.run.config, "samples_every", 0)
        display.step(batch.metrics, self.loop.steps)
        if every and self.loop.steps_done % every == 0:
            display.samples(batch.logged)
        for warning in alarms.check(batch.metrics, batch.logged):
            display.warn(warning)

    def _evaluate(self, when: str) -> Evaluation:
        def activity(what: str, done: int, total: int) -> None:
            SIGNALS.check()  # one of several ranks may have nowhere else to take it
            self.run.display.activity(what, done, total)

        with SIGNALS.released():
            evaluation = self.loop.evaluate(activity)
        self.run.display.evaluation(when, evaluation["result"])
        return evaluation

    def _evaluate_if_due(self, batch: Batch) -> None:
        step, every = self.loop.steps_done, self.run.config.eval_every
        if every and step % every == 0:
            self.latest = step, self._evaluate(f"step {step}")
            batch.metrics["eval"] = self.loop.compare(self.before, self.latest[1])["eval_after"]
            batch.metrics |= {f"eval/{name}": value for name, value in self.latest[1]["result"].items()}
            self._keep_if_best(batch.metrics["eval"])

    def _keep_if_best(self, score: float | None) -> None:
        if self.run.config.keep_best and score is not None and score > self.best.get("eval_best", -1):
            save_model(self.run, self.loop, "best", self.run.config.save_dtype)
            self.best = {"eval_best": score, "best_step": self.loop.steps_done}

    def _call_back(self, batch: Batch) -> bool:
        """Returns whether any callback, on any rank, has asked to stop."""
        offered, stop = {"episodes": batch.logged, "learner": self.loop.learner}, False
        for callback in self.callbacks:
            with SIGNALS.released(check=False):  # it may be an evaluation of the user's own
                answer = callback(batch.metrics, **{name: offered[name] for name in wanted_by(callback)})
            # Not any true value, as `file.write(...)` returns one. But NumPy and torch have their own True.
            stop |= str(getattr(answer, "dtype", type(answer).__name__)).endswith("bool") and bool(answer)
        return bool(self.callbacks) and any(self.run.ranks.gather(stop))

    def _has_checkpoints(self) -> bool:
        return bool(self.run.ranks.first(lambda: checkpoints.saved(self.run.path)))

    def _state(self) -> State:
        own = {"steps_done": self.loop.steps_done, "baseline": self.before, "best": self.best}
        return own | self.loop.state()

    def _restore(self, checkpoint: Checkpoint) -> None:
        run, loop, step = self.run, self.loop, checkpoint.state["steps_done"]
        if step > loop.steps:
            raise ValueError(f"cannot resume {run.path} up to step {loop.steps}: it is at {step}")
        try:
            loop.restore(checkpoints.read(checkpoint, loop.learner, run.config.model))
        except ValueError as error:
            raise ValueError(f"cannot resume {run.path}: {error}") from error
        self.before, self.best = checkpoint.state["baseline"], checkpoint.state.get("best", {})
        run.ranks.first(lambda: checkpoints.go_back_to(checkpoint, run))
        run.display.say(f"resuming after step {step}")
        if run.stored and run.stored.learning_rate != run.config.learning_rate:
            run.display.say(
                f"the learning rate was {run.stored.learning_rate:g}, and is now {run.config.learning_rate:g}"
            )
        if checkpoint.path.name == checkpoints.FINAL and step < loop.steps:
            run.display.say("the optimiser starts afresh, as the run kept no checkpoint; see --save-every")
            self._write_checkpoint()  # the model folder is about to be replaced


def save_model(run: Run, loop: Steps, name: str, dtype: str = "auto", merge: bool = True) -> None:
    """Writes the loop's model to a folder of this name in the run."""
    learner = loop.learner

    def write(folder: Path) -> None:
        learner.save(folder, merge=merge, dtype=None if dtype == "auto" else dtype)

    with loop.finished_weights():
        run.write(name, write, collective=learner.sharded)
