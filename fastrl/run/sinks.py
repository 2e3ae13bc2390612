"""Copies of a run's metrics for other tools. metrics.jsonl is the record, so a sink may fail."""

import contextlib
import importlib.util
import json
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from fastrl.config.run import RunSettings


class Sink(Protocol):
    last: int  # the last step that it holds

    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...
    def summarise(self, numbers: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Writes on the caller's thread, so a killed run loses nothing and an error is seen at once."""

    def __init__(self, run: Path, config: RunSettings, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run / "tensorboard"
        folder.mkdir(exist_ok=True)
        self.last = min(step - 1, _last_step(folder))
        file = folder / f"events.out.tfevents.{time.time():.6f}.fastrl"  # read in the order of their names
        self._event, self._records = Event, RecordWriter(file.open("xb"))
        self._write(file_version="brain.Event:2")
        # Readers forget what an earlier file says from this step on.
        self._write(step=self.last + 1, session_log={"status": SessionLog.START})

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._write(step=step, summary={"value": values})
        self.last = step

    def summarise(self, numbers: Mapping[str, float]) -> None:
        self.log(self.last, {f"summary/{name}": value for name, value in numbers.items()})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _last_step(folder: Path) -> int:
    """The sink may have been off, or dropped, for the steps after it."""
    last = 0
    for file in sorted(folder.glob("*.fastrl")):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        for event in LegacyEventFileLoader(str(file)).Load():
            if event.step:
                last = event.step - event.HasField("session_log")
    return last


class WeightsAndBiases:
    """Its history cannot be cut back, so the steps that a resumed run does again are not sent again."""

    def __init__(self, run: Path, config: RunSettings, step: int) -> None:
        import wandb

        self._file = run / "wandb.json"
        state = json.loads(self._file.read_text("utf-8")) if self._file.exists() else {}
        self._id, self.last = state.get("id") or secrets.token_hex(8), state.get("step", 0)
        self._run = wandb.init(
            id=self._id,
            resume="allow",
            dir=run,
            project=os.environ.get("WANDB_PROJECT", "fastrl"),
            name=os.environ.get("WANDB_NAME", run.resolve().name),
            config=config.model_dump(),
            reinit="create_new",  # the program may have a run of its own
            settings=wandb.Settings(console="off", quiet=True),
        )

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log(dict(numbers), step=step, commit=True)
        self.last = step
        draft = self._file.with_name(".wandb.json.draft")
        draft.write_text(json.dumps({"format_version": 1, "id": self._id, "step": step}), "utf-8")
        draft.replace(self._file)

    def summarise(self, numbers: Mapping[str, float]) -> None:
        self._run.summary.update(dict(numbers))

    def close(self) -> None:
        self._run.finish()


KINDS: dict[str, Callable[[Path, RunSettings, int], Sink]] = {
    "tensorboard": TensorBoard,  # the name of its setting, its package and its extra
    "wandb": WeightsAndBiases,
}


class Sinks:
    """Those that `config` asks for. They open at the first step: a run that fails before leaves nothing."""

    def __init__(self, config: RunSettings, run: Path) -> None:
        self._config, self._run = config, run
        self._waiting = [name for name in KINDS if getattr(config, name)]
        self._open: dict[str, Sink] = {}
        for name in self._waiting:
            found = importlib.util.find_spec(name)
            if found is None or found.origin is None:  # both leave folders of their name about
                raise ImportError(f"--{name} needs the {name} extra: pip install '.[{name}]'")

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Call it once the step is in metrics.jsonl, from which a sink that is behind catches up."""
        self._catch_up(metrics["step"])
        self._each(lambda sink: _send(sink, metrics))

    def summarise(self, summary: Mapping[str, Any]) -> None:
        self._catch_up(summary["steps"] + 1)  # a resumed run may have had no step left
        self._each(lambda sink: sink.summarise(_numbers(summary)))

    def close(self) -> None:
        self._each(lambda sink: sink.close())
        self._open.clear()

    def _catch_up(self, step: int) -> None:
        """`step` is the first that this process does."""
        while self._waiting:
            name = self._waiting.pop(0)
            try:
                sink = self._open[name] = KINDS[name](self._run, self._config, step)
                for earlier in self._logged():
                    _send(sink, earlier)
            except Exception as error:
                self._drop(name, error)

    def _logged(self) -> Iterator[dict[str, Any]]:
        with open(self._run / "metrics.jsonl", "rb") as file:
            yield from map(json.loads, file)

    def _each(self, call: Callable[[Sink], None]) -> None:
        for name, sink in list(self._open.items()):
            try:
                call(sink)
            except Exception as error:
                self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        if sink := self._open.pop(name, None):
            with contextlib.suppress(Exception):
                sink.close()
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"fastrl: going on without {name}, which failed: {cause}", RuntimeWarning, stacklevel=2)


def _send(sink: Sink, metrics: Mapping[str, Any]) -> None:
    if metrics["step"] > sink.last:
        sink.log(metrics["step"], _numbers(metrics))


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    return {name: x for name, x in record.items() if name != "step" and isinstance(x, int | float)}
