"""What a run shows: a line for each step, and on a terminal a bar below them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from fastrl.engine import Engine
from fastrl.train.config import TrainConfig

OUTCOMES = {
    "score": "held-out score {eval_before:.1%} -> {eval_after:.1%}",
    "win_rate": "held-out win rate against the starting model {eval_after:.1%}",
}


class Display:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=quiet or not self._console.is_terminal,
        )
        self._activity: tuple[str, TaskID] | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def activity(self, name: str, done: int = 0, total: int | None = None) -> None:
        if self._activity is None or self._activity[0] != name:
            if self._activity:
                self._bar.remove_task(self._activity[1])
            self._activity = (name, self._bar.add_task(name, total=total, completed=done))
        self._bar.update(self._activity[1], completed=done)

    def begin(self, config: TrainConfig, engine: Engine, problems: int, held_out: int, path: Path) -> None:
        how = "native engine" if engine.native else "transformers fallback"
        dtype = str(engine.dtype).removeprefix("torch.")
        self._console.print(f"{config.model} by {config.algorithm} ({how}, {engine.device}, {dtype})")
        self._console.print(
            f"{config.data or 'generated sums'}: {problems} problems, and {held_out} held out"
        )
        self._console.print(f"writing to {path}")

    def evaluation(self, when: str, result: Mapping[str, float]) -> None:
        if result:
            # Accuracy says little about a reward that is not just right or wrong.
            binary = result.get("score") == result["accuracy"]
            accuracy = f"accuracy {result['accuracy']:.1%}, " if binary else ""
            self._console.print(
                f"held out, {when}: {accuracy}reward {result['reward']:.3f}, "
                f"length {result['length']:.1f}, cut off {result['truncated']:.0%}",
                style="bold",
            )

    def say(self, message: str) -> None:
        self._console.print(message)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        reward = " none" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
        note = "" if metrics["trained_tokens"] else "  (no update: rewards do not differ)"
        self._console.print(
            f"step {metrics['step']:>{len(str(steps))}}/{steps}  reward {reward}  "
            f"length {metrics['length']:5.1f}  {metrics['tokens_per_second']:5.0f} tokens/s  "
            f"{metrics['step_seconds']:5.1f} s{note}"
        )

    def end(self, summary: Mapping[str, Any]) -> None:
        if line := OUTCOMES.get(summary["eval_metric"]):
            self._console.print(line.format_map(summary), style="bold")
        self._console.print(
            f"done in {summary['seconds']:.0f} s; the model is in {Path(summary['out'], 'model')}"
        )
