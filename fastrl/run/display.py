"""What a run shows: a line for each step, and on a terminal a bar below them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from fastrl.types import Prompt, Trajectory

EXCERPT = 100  # characters from each end of a sample
OUTCOMES = {
    "score": "held-out score {eval_before:.1%} -> {eval_after:.1%}",
    "win_rate": "held-out win rate against the starting model {eval_after:.1%}",
    "pair_accuracy": "held-out pairs in the right order {eval_before:.1%} -> {eval_after:.1%}",
    "token_probability": "held-out probability of a token {eval_before:.1%} -> {eval_after:.1%}",
    "teacher_agreement": "held-out agreement with the teacher {eval_before:.1%} -> {eval_after:.1%}",
}
HELD_OUT = {
    "win_rate": "win rate {:.1%}",
    "judge": "judge {:.3f}",
    "kl": "KL {:.2f}",
    "teacher_kl": "KL to the teacher {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "loss": "loss {:.3f}",
    "reward": "reward {:.3f}",
    "turns": "turns {:.1f}",
    "length": "length {:.1f}",
    "length_wrong": "when wrong {:.1f}",
    "truncated": "cut off {:.0%}",
}
STEP = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:4.0%}",
    "reward": "reward {:.3f}",
    "teacher_kl": "KL to the teacher {:.3f}",
    "success": "success {:4.0%}",
    "turns": "turns {:4.1f}",
    "length": "length {:5.1f}",
    "queries": "queries {:d}",
    "tokens_per_second": "{:5.0f} tokens/s",
    "step_seconds": "{:5.1f} s",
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

    def evaluation(self, when: str, result: Mapping[str, float]) -> None:
        shown: dict[str, float | None] = dict(result)
        # Accuracy says little about a reward that is not just right or wrong.
        if "reward" in shown and shown.get("score") != shown.get("accuracy"):
            shown |= dict.fromkeys(("accuracy", "length_wrong"))
        if parts := _formatted(shown, HELD_OUT):
            self._console.print(f"held out, {when}: {', '.join(parts)}", style="bold")

    def say(self, message: str) -> None:
        self._console.print(message)

    def warn(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="yellow")

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        parts = _formatted(metrics if metrics.get("reward") is None else {**metrics, "loss": None}, STEP)
        if metrics.get("lost_episodes"):
            parts.append(f"({metrics['lost_episodes']:g} episodes lost)")
        if not metrics["trained_tokens"]:
            flat = metrics.get("flat_groups", 1) == 1
            parts.append("(no update: rewards do not differ)" if flat else "(no update)")
        self._console.print("  ".join([f"step {metrics['step']:>{len(str(steps))}}/{steps}", *parts]))

    def samples(self, episodes: Sequence[Trajectory]) -> None:
        """Shows the prompt whose rewards differ most, with its best and its worst completion."""
        groups = defaultdict(list)
        for episode in episodes:
            if episode.reward is not None and "completion" in episode.info:
                groups[episode.group].append((episode.reward, episode.info))
        ranked = [sorted(group, key=lambda sample: -sample[0]) for group in groups.values()]
        if group := max(ranked, key=lambda group: group[0][0] - group[-1][0], default=None):
            self.say(f"  prompt: {_excerpt(group[0][1]['prompt'])}")
            for reward, info in [group[0], *group[1:][-1:]]:
                self.say(f"  reward {reward:.3g}: {_excerpt(info['completion'])}")

    def end(self, summary: Mapping[str, Any]) -> None:
        if line := OUTCOMES.get(summary["eval_metric"]):
            self._console.print(line.format_map(summary), style="bold")
        if "best_step" in summary:
            best = Path(summary["out"], "best")
            self.say(
                f"the best was {summary['eval_best']:.1%}, at step {summary['best_step']}; it is in {best}"
            )
        self._console.print(
            f"done in {summary['seconds']:.0f} s; the model is in {Path(summary['out'], 'model')}"
        )


def _formatted(figures: Mapping[str, Any], formats: Mapping[str, str]) -> list[str]:
    return [text.format(figures[name]) for name, text in formats.items() if figures.get(name) is not None]


def _excerpt(text: Prompt) -> str:
    """Quotes it on one line, so that nothing a model writes can act on the terminal."""
    text = text if isinstance(text, str) else " | ".join(str(message.get("content")) for message in text)
    return repr(text if len(text) <= 2 * EXCERPT else f"{text[:EXCERPT]} ... {text[-EXCERPT:]}")
