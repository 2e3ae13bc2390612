"""A run as each of its ranks sees it. All of them read the folder, and the first one writes and prints."""

import contextlib
import json
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastrl.config.base import traits
from fastrl.config.files import Config, read_config
from fastrl.config.run import RunSettings
from fastrl.parallel import Ranks, process_count
from fastrl.run import atomic, folder
from fastrl.run.display import Display
from fastrl.run.folder import RunFolder
from fastrl.run.sinks import Sinks
from fastrl.run.stopping import SIGNALS
from fastrl.types import Trajectory

GRACE_SECONDS = 2.0  # for rank 0 to say what went wrong: once any rank has exited, torchrun ends the rest


def require_one_process(what: str) -> None:
    if (count := process_count()) > 1:
        raise ValueError(f"{what} runs in one process, not {count}: start it without torchrun")


@contextlib.contextmanager
def joined_ranks(config: RunSettings) -> Iterator[Ranks]:
    """Goes around a whole command. Only the first rank raises the error that stops it; the others exit."""
    ranks = Ranks.join(config.device)
    if config.fsdp and ranks.size == 1:
        message = (
            "fsdp has no effect in one process: start several with `torchrun --nproc-per-node N -m fastrl`"
        )
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=4)
    with contextlib.ExitStack() as stack:
        if ranks.rank:
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = lambda *_, **__: None
        try:
            with SIGNALS.caught(ranks.size > 1), ranks.together():
                yield ranks
        except BaseException:
            if not ranks.rank or ranks.broken:
                raise
            time.sleep(GRACE_SECONDS)
            raise SystemExit(1) from None


@dataclass
class Run:
    config: RunSettings
    ranks: Ranks
    folder: RunFolder
    display: Display
    sinks: Sinks
    stored: RunSettings | None  # the config that it had, if it began in an earlier process
    resources: contextlib.ExitStack  # closed when the run ends
    started: float = field(default_factory=time.perf_counter)
    go_on: str = ""  # tells the user how to resume it, or the run of which it is a stage

    @property
    def path(self) -> Path:
        return self.folder.path

    def has(self, name: str) -> bool:
        return bool(self.ranks.first((self.path / name).exists))

    def write(self, name: str, write: Callable[[Path], object], collective: bool = False) -> None:
        """Replaces a file or folder whole. A collective `write` is called on every rank."""
        if not collective:
            self.ranks.first(lambda: self.folder.replace(name, write))
            return

        def in_step(draft: Path) -> None:
            self.ranks.gather(None)  # the first rank has made room for the draft
            write(draft)
            self.ranks.gather(None)

        with self.ranks.together():
            if self.ranks.rank:
                in_step(atomic.draft_of(self.path / name))
            else:
                self.folder.replace(name, in_step)

    def log(self, metrics: Mapping[str, Any], episodes: Iterable[Trajectory]) -> None:
        if not self.ranks.rank:
            self.folder.log(metrics, episodes)
            self.sinks.log(metrics)

    def summary(self) -> dict[str, Any] | None:
        """Returns the stored summary, if the run has finished."""
        if not (self.has("model") and self.has("summary.json")):
            return None
        summary: dict[str, Any] = json.loads(self.ranks.first((self.path / "summary.json").read_bytes))
        del summary["format_version"]
        return summary

    def announce(self, summary: Mapping[str, Any]) -> None:
        if not self.ranks.rank:
            self.sinks.summarise(summary)
        self.display.end(summary)


@contextlib.contextmanager
def open_run(config: RunSettings, ranks: Ranks, resume: bool, quiet: bool) -> Iterator[Run]:
    if resume and config.out is None:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    path = ranks.first(folder.new_path) if config.out is None else Path(config.out)
    sinks = Sinks(config, path)
    with contextlib.ExitStack() as stack:
        files = RunFolder(path) if ranks.rank else stack.enter_context(folder.claim(path, resume))
        display = stack.enter_context(Display(quiet or ranks.rank > 0))
        stack.callback(sinks.close)
        stored = None
        if ranks.first(lambda: folder.is_run(path)):
            stored = _resumable(path, config)
        elif not ranks.rank:  # now, as an early stage may store something that a resumed run should find
            files.cut_logs({})
            files.write_config(config)
        yield Run(config, ranks, files, display, sinks, stored, stack)


def as_begun(config: Config, resume: bool, ranks: Ranks) -> Config:
    """Gives a resumed run the precision that it began in. Release 0.2 had only float32 on a CPU."""
    path = Path(config.out or "")
    if not (resume and config.out and config.training_precision == "auto" and ranks.device.type == "cpu"):
        return config
    if not ranks.first(lambda: folder.is_run(path)):
        return config
    stored = read_config(type(config), path / "config.toml")
    begun = stored.train_dtype if "train_dtype" in stored.model_fields_set else "float32"
    return config.model_copy(update={"train_dtype": begun})


def _resumable(path: Path, config: RunSettings) -> RunSettings:
    """Returns the stored config, unless `config` differs from it in a setting that may not change."""
    stored = read_config(type(config), path / "config.toml")
    before, now = stored.model_dump(), config.model_dump()
    free = {name for name in now if traits(type(config), name).may_change}
    if before.get("rollout_workers") and now["rollout_workers"]:  # how many changes nothing; having none does
        free.add("rollout_workers")
    free |= {"train_dtype"} - stored.model_fields_set
    for key in sorted(now.keys() - free):
        if before[key] != now[key]:
            raise ValueError(f"cannot resume {path}: it ran with {key} = {before[key]!r}, not {now[key]!r}")
    return stored
