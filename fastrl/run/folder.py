"""What a run leaves on disk. docs/reference/run-folder.md describes the format."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastrl.config.files import FORMAT_VERSION, MAX_BYTES, to_toml
from fastrl.config.run import RunSettings
from fastrl.data import inline
from fastrl.run import atomic
from fastrl.types import Trajectory

WARMED_UP = "start"  # the folder of the model after the supervised steps before RL
WARMING_UP = "warm-up"  # the run folder of those steps, until they are done
INPUTS = "inputs.json"
LOGS = ("metrics.jsonl", "episodes.jsonl")


def new_path() -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    paths = (Path("runs", f"{stem}-{n}" if n else stem) for n in itertools.count())
    return next(path for path in paths if not path.exists())


def is_run(path: Path) -> bool:
    """A config.toml alone may be someone's own, in a folder that is not ours to write over."""
    return (path / "config.toml").is_file() and (path / LOGS[0]).is_file()


def stage_folder(index: int) -> str:
    """Returns where in the run folder a sequence of tasks keeps the model after this stage."""
    return f"stages/{index + 1}"


def starting_model(run: Path, model: str, stage: int = 0) -> str:
    """Returns the model that a stage began with: `model`, unless an earlier stage of the run made one."""
    earlier = [stage_folder(stage - 1)] if stage else [WARMED_UP, "sft/model"]
    return next((str(run / name) for name in earlier if (run / name).is_dir()), model)


def check_writable(folder: Path) -> None:
    """Creates it if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write to {folder}: {cause}. Choose another --out") from None


@contextlib.contextmanager
def claim(path: Path, resume: bool) -> Iterator["RunFolder"]:
    """Takes the folder for this run alone. One that fails before its first step leaves nothing behind."""
    created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    check_writable(path)
    with _locked(path):
        # A folder that never began may be resumed, so that one command can both start and restart a job.
        empty = all(map(_is_blank, path.iterdir()))
        if not empty and not (resume and is_run(path)):
            advice = ", or pass --resume" if is_run(path) else ""
            raise FileExistsError(f"{path} exists and is not empty: choose another --out{advice}")
        atomic.tidy(path)
        atomic.tidy(path / "checkpoints")
        run = RunFolder(path)
        try:
            yield run
        except BaseException:
            with contextlib.suppress(OSError):
                ours = {*map(path.joinpath, ["config.toml", INPUTS, *LOGS]), *path.glob("rows-*.jsonl")}
                if empty and not any(run.log_sizes.values()) and {*path.iterdir()} <= ours:
                    for file in ours:
                        atomic.remove(file)
                    for folder in created:
                        folder.rmdir()
            raise


def _is_blank(entry: Path) -> bool:
    """Tells whether a run that was killed before it had its config.toml may have left this."""
    if entry.name in LOGS:
        return entry.is_file() and not entry.stat().st_size
    return entry == atomic.hidden(entry.with_name("config.toml"), atomic.DRAFT)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another run is writing to {folder}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)  # closing is not enough if a reward function has forked
        os.close(handle)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_sizes = dict.fromkeys(LOGS, 0)  # in bytes, up to the last step that was logged in full
        self._unwritten = dict.fromkeys(LOGS, b"")

    def write_config(self, config: RunSettings) -> None:
        text = to_toml(config).encode()
        if len(text) > MAX_BYTES:
            raise ValueError("the settings take over 1 MiB, so the run could be neither resumed nor reported")
        self.replace("config.toml", lambda file: file.write_bytes(text))
        for table in (vars(config), *getattr(config, "tasks", ())):
            for value in table.values():
                inline.keep(value, self.path)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps(_plain({"format_version": FORMAT_VERSION, **summary}), indent=2)
        self.replace("summary.json", lambda file: file.write_text(text + "\n", "utf-8"))

    def log(self, metrics: Mapping[str, Any], trajectories: Iterable[Trajectory]) -> None:
        atomic.remove(self.path / "summary.json")  # of a finished run that is now going further
        episodes = _lines({"step": metrics["step"], **episode(t)} for t in trajectories)
        for name, text in zip(LOGS, (_lines([metrics]), episodes), strict=True):
            self._unwritten[name] += text.encode()
        self.flush_logs()

    def flush_logs(self, durably: bool = False) -> None:
        """A step is in both logs or in neither. One that did not fit is written by the next call."""
        try:
            for name in reversed(LOGS):  # whoever reads a step's metrics will find its episodes
                with open(self.path / name, "ab") as file:
                    file.write(self._unwritten[name])
                if durably:
                    atomic.sync(self.path / name)
        except BaseException as error:
            with contextlib.suppress(OSError):
                self.cut_logs(self.log_sizes)
            if isinstance(error, OSError):
                raise OSError(f"cannot write {self.path / name}: {error}") from error
            raise
        sizes = {name: (self.path / name).stat().st_size for name in LOGS}
        self.log_sizes, self._unwritten = sizes, dict.fromkeys(LOGS, b"")

    def cut_logs(self, sizes: Mapping[str, int]) -> None:
        """Cuts them back to where they stood at a checkpoint, as the steps after it will be logged again."""
        for name in LOGS:
            with open(self.path / name, "ab") as file:
                self.log_sizes[name] = file.truncate(min(file.tell(), sizes.get(name, 0)))

    def replace(self, name: str, write: Callable[[Path], object]) -> None:
        """Writes a file or folder under another name first, so that it is never seen half written."""
        atomic.replace(self.path / name, write)


def episode(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "group": trajectory.group,
        "reward": trajectory.reward,
        "terminated": trajectory.terminated,
        **trajectory.info,
        "token_ids": trajectory.token_ids,
        **({"branches": trajectory.branches} if trajectory.branches else {}),
        "turns": [vars(turn) for turn in trajectory.turns],
        "logprobs": [round(logp, 5) for logp in trajectory.logprobs],
    }


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(_lines(records))


def _lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(_plain(record)) + "\n" for record in records)


def _plain(value: Any) -> Any:
    """As strict JSON, which has no NaN, whatever a reward function logs or a data file holds."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
