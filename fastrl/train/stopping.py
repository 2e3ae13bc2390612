"""Stopping early without losing the work so far."""

import contextlib
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from fastrl.train import checkpoints
from fastrl.train.base_loop import Assessment, BaseLoop
from fastrl.train.run_folder import RunFolder
from fastrl.train.updater import RejectedUpdate


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP on its way out. A SystemExit would be taken for a fault of whatever user code ran."""


class Interrupts:
    """Makes exceptions of Ctrl-C, SIGTERM and SIGHUP, and holds one back while an update is half done."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._replaced: dict[int, Any] = {}
        self._holding = False
        self._waiting: BaseException | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # A program's own handler stays, and so does nohup.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())
        if isinstance(error, Terminated):
            stop = SystemExit(*error.args)
            stop.__notes__ = getattr(error, "__notes__", [])
            raise stop from None

    def _handle(self, number: int, _: object) -> None:
        stop = _stop(number)
        if not self._holding or self._waiting:  # whoever asks twice does not want to wait
            raise stop
        self._waiting = stop
        self._on_wait()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holding, self._waiting = True, None
        try:
            yield
        finally:
            self._holding = False
        if self._waiting:
            raise self._waiting


class HeldSignals(Interrupts):
    """The other way round, for a process that must stay in step with others: signals wait for `allowed`."""

    def __init__(self) -> None:
        super().__init__(lambda: None)

    def __enter__(self) -> Self:
        self._holding, self._waiting = True, None
        return super().__enter__()

    def _handle(self, number: int, _: object) -> None:
        self._waiting = self._waiting or _stop(number)  # a launcher and a scheduler may both send one
        if not self._holding:
            self._holding = True
            raise self._waiting

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._holding = False
            if self._waiting:
                raise self._waiting
            yield
        finally:
            self._holding = True


def _stop(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number)


@contextlib.contextmanager
def whole_step(loop: BaseLoop) -> Iterator[None]:
    """Notes a step that fails once it has changed the weights or been counted: none can resume there."""
    before = loop.learner.applied, loop.steps_done
    try:
        yield
    except BaseException:
        loop.torn = (loop.learner.applied, loop.steps_done) != before
        raise


def rescue(error: BaseException, run: RunFolder, loop: BaseLoop, baseline: Assessment, by_flags: bool) -> str:
    """Saves the run that `error` stopped, and says what is where. `by_flags`: the command can resume it."""
    stopped, name = f"Stopped after step {loop.steps_done} of {loop.steps}.", loop.config.command
    go_on = f"To go on: call {name}() again with this folder as out, and resume=True"
    if by_flags:
        go_on = f"To go on: fastrl {name} --out {shlex.quote(str(run.path))} --resume"
    if isinstance(error, FloatingPointError) and not isinstance(error, RejectedUpdate):
        # They are not worth saving, and a checkpoint of this step has them too.
        earlier = [
            path for path in checkpoints.saved(run.path) if checkpoints.step_of(path) < loop.steps_done
        ]
        where = f" The last checkpoint before this step is {earlier[-1]}." if earlier else ""
        return f"{stopped} The weights have diverged; try a lower learning rate.{where}"
    outcome = "A step was left half done, so the weights are not saved."
    if not loop.torn:
        try:
            checkpoints.save(run, loop, baseline)
            checkpoints.export(run, loop)
        except Exception as failure:  # the first error is the one to raise
            outcome = f"Saving failed: {failure}."
        else:
            return f"{stopped} The weights so far are in {run.path / 'model'}. {go_on}"
    kept = checkpoints.saved(run.path)
    return f"{stopped} {outcome}" + (f" The last checkpoint is {kept[-1]}. {go_on}" if kept else "")
