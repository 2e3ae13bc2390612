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

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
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


def rescue(error: BaseException, run: RunFolder, loop: BaseLoop, baseline: Assessment, by_flags: bool) -> str:
    """Saves the run that `error` stopped, and says what is where. `by_flags`: the command can resume it."""
    stopped = f"Stopped after step {loop.steps_done} of {loop.steps}."
    command = f"fastrl {loop.config.command} --out {shlex.quote(str(run.path))} --resume"
    if isinstance(error, FloatingPointError) and not isinstance(error, RejectedUpdate):
        # They are not worth saving, and a checkpoint of this step has them too.
        outcome = "The weights have diverged; try a lower learning rate."
    else:
        try:
            checkpoints.save(run, loop, baseline)
            run.replace("model", loop.save_model)
        except Exception as failure:  # the first error is the one to raise
            outcome = f"Saving failed: {failure}."
        else:
            how = (
                command
                if by_flags
                else f"call {loop.config.command}() again with this folder as out, and resume=True"
            )
            return f"{stopped} The weights so far are in {run.path / 'model'}. To go on: {how}"
    earlier = [
        path for path in checkpoints.saved(run.path) if path < run.path / checkpoints.name_at(loop.steps_done)
    ]
    return f"{stopped} {outcome}" + (
        f" The last checkpoint before this step is {earlier[-1]}." if earlier else ""
    )
