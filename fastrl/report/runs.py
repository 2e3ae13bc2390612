"""All that the page shows of one run folder. docs/reference/run-folder.md has the format."""

import contextlib
import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastrl.report import logs
from fastrl.report.curves import MAX_CURVES, Curves, phases
from fastrl.report.episodes import as_text, flattened, shown
from fastrl.report.sampling import sample
from fastrl.report.tokens import Pieces, find_tokenizer

FORMAT_VERSION = 1
MAX_MIB = {"config.toml": 1, "summary.json": 1024}  # a summary names every row that was left out


def check_run(folder: Path) -> None:
    if not folder.exists():
        raise FileNotFoundError(f"there is no run folder {folder}")
    if not (folder / "metrics.jsonl").is_file():
        inside = f"; for the runs in it, give {folder / '*'}" if any(folder.glob("*/metrics.jsonl")) else ""
        raise ValueError(f"{folder} is not a run folder: it has no metrics.jsonl{inside}")


def read_run(folder: Path, episodes: int) -> dict[str, Any]:
    config = _table(folder / "config.toml", tomllib.loads)
    summary = _table(folder / "summary.json", json.loads)
    notes: list[str] = []
    return {
        "settings": [(name, as_text(value)) for name, value in flattened(config)],
        "finished": bool(summary),
        "evalMetric": as_text(summary.get("eval_metric") or ""),
        **_metrics(folder / "metrics.jsonl", summary, notes),
        **_episodes(folder, str(config.get("model")), episodes, notes),
        "notes": notes,
    }


def _table(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_MIB[path.name] << 20:
        raise ValueError(f"{path} is over {MAX_MIB[path.name]} MiB, so no run wrote it")
    try:
        table = dict(parse(path.read_text("utf-8-sig")))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version!r}, and this fastrl reads {FORMAT_VERSION}")
    return table


def _metrics(path: Path, summary: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    curves, times, step, unreadable = Curves(), Curves(), 0, 0
    curves.add(0, _held_out(summary, "before"))
    for _, line in logs.lines(path):
        if (metrics := logs.record(line)) is None:
            unreadable += 1
            continue
        step = max(step, metrics["step"])
        curves.add(metrics["step"], metrics)
        times.add(metrics["step"], phases(metrics))
    curves.add(step, _held_out(summary, "after"))
    notes += _skipped(path, unreadable)
    if curves.overflowed:
        notes.append(f"only the first {MAX_CURVES} metrics are kept")
    seconds = [(name, drawn["total"]) for name, drawn in times.drawn()]
    return {"steps": step, "curves": curves.drawn(), "phases": seconds}


def _held_out(summary: Mapping[str, Any], when: str) -> dict[str, Any]:
    """Returns the held-out figures under the names that `eval_every` logs."""
    figures = summary[when] if isinstance(summary.get(when), dict) else {}
    return {"eval": summary.get(f"eval_{when}")} | {f"eval/{name}": x for name, x in figures.items()}


def _episodes(folder: Path, model: str, limit: int, notes: list[str]) -> dict[str, Any]:
    path = folder / "episodes.jsonl"
    chosen = sample(path, limit)
    pieces, episodes = Pieces(find_tokenizer(folder, model) if chosen.episodes else None), []
    for episode in chosen.episodes:
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, OverflowError):
            episodes.append(shown(episode, pieces))
    notes += _skipped(path, chosen.unreadable + len(chosen.episodes) - len(episodes))
    if episodes and pieces.tokenizer is None:
        notes.append("no tokenizer.json was found, so tokens are shown as ids")
    return {"episodes": episodes, "episodesLogged": chosen.total, "pieces": pieces.table}


def _skipped(path: Path, count: int) -> list[str]:
    lines = f"{count} torn or unreadable line{'s' * (count > 1)}"
    return [f"{lines} of {path.name} left out"] if count else []
