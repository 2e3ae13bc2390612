"""What a run leaves on disk. docs/run-folder.md describes the format."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fastrl.train.config import TrainConfig
from fastrl.train.config_files import FORMAT_VERSION, to_toml
from fastrl.types import Trajectory

LOGS = ("metrics.jsonl", "episodes.jsonl")


def unused_path(out: str | None) -> Path:
    """Where a new run goes. Nothing is created yet, so a run that fails to start leaves nothing."""
    if out is None:
        return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    path = Path(out)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(
            f"{out} exists and is not an empty folder: choose another --out, or pass --resume"
        )
    return path


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def write_config(self, config: TrainConfig) -> None:
        self.replace("config.toml", lambda file: file.write_text(to_toml(config), "utf-8"))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2)
        self.replace("summary.json", lambda file: file.write_text(text + "\n", "utf-8"))

    def log(self, metrics: Mapping[str, Any], trajectories: Iterable[Trajectory]) -> None:
        append_lines(
            self.path / "episodes.jsonl", ({"step": metrics["step"], **episode(t)} for t in trajectories)
        )
        append_lines(self.path / "metrics.jsonl", [metrics])

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in LOGS}

    def cut_logs(self, sizes: Mapping[str, int]) -> None:
        """Back to where they stood at a checkpoint: the steps after it will be logged again."""
        for name in LOGS:
            with open(self.path / name, "ab") as file:
                file.truncate(min(file.tell(), sizes.get(name, 0)))

    def replace(self, name: str, write: Callable[[Path], object]) -> None:
        """Writes a file or folder under another name first, so that it is never seen half written."""
        final = self.path / name
        draft, old = (final.with_name(f".{final.name}.{suffix}") for suffix in ("draft", "old"))
        final.parent.mkdir(exist_ok=True)
        try:
            _remove(draft)
            write(draft)
            for file in draft.iterdir() if draft.is_dir() else [draft]:
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
            if final.is_dir():
                _remove(old)
                final.rename(old)
            draft.replace(final)
            _remove(old)
        finally:
            _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def episode(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "group": trajectory.group,
        "reward": trajectory.reward,
        "terminated": trajectory.terminated,
        **trajectory.info,
        "token_ids": trajectory.token_ids,
        "turns": [vars(turn) for turn in trajectory.turns],
        "logprobs": [round(logp, 5) for logp in trajectory.logprobs],
    }


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record, default=str) + "\n" for record in records))
