"""The one interface to preferences."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from fastrl.rewards.answers import Answer
from fastrl.rewards.scoring import RewardError, _as_float
from fastrl.types import Prompt
from fastrl.user_code.calling import Outcome, Remote
from fastrl.user_code.worker import hung


@dataclass(frozen=True)
class Pair:
    """Two answers to one prompt. A reward function that judges them also gets the `columns`."""

    prompt: Prompt
    a: Answer
    b: Answer
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for a judging reward function


@runtime_checkable
class Judge(Protocol):
    """Any object that compares answers. Its labels are stored under its `source`."""

    source: str  # who judges; stored with each label

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        """For each pair the probability that `a` is better: 0.5 is a tie, and None means skipped."""


class Give(Protocol):
    def __call__(self, index: int, probability: float | None, left: str | None = None) -> None: ...


class GradualJudge:
    """A judge that hands over each label as it has it, so that a crash loses none."""

    source: str

    def label(self, pairs: Sequence[Pair], give: Give) -> None:
        raise NotImplementedError

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        labels: dict[int, float | None] = {}
        self.label(pairs, lambda index, probability, left=None: labels.update({index: probability}))
        return [labels[index] for index in range(len(pairs))]


@dataclass
class Hangs:
    """In the worker process, a judge that hangs or crashes on a few pairs skips them."""

    function: Callable[..., Any]
    source: str
    asked: int = 0
    skipped: int = 0

    def is_one(self, outcome: Outcome) -> bool:
        return isinstance(self.function, Remote) and hung(outcome)

    def skips(self, outcome: Outcome, pair: Pair) -> bool:
        if not self.is_one(outcome) or self.skipped >= max(2, self.asked // 4):
            return False
        self.skipped += 1
        message = f"judge {self.source} hung or crashed on {pair.a!r:.100} against {pair.b!r:.100}"
        warnings.warn(f"fastrl: a pair was skipped, as {message}", RuntimeWarning, stacklevel=4)
        return True


def checked(source: str, value: Any) -> float | None:
    probability = None if value is None else _as_float(value)
    if probability is not None and not 0 <= probability <= 1:
        raise RewardError(f"judge {source} returned {value!r:.80}, not a probability from 0 to 1 or None")
    return probability


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)}{function.args or ''}{function.keywords or ''}"
    name = getattr(function, "__qualname__", type(function).__qualname__)
    line = f":{function.__code__.co_firstlineno}" if name.endswith("<lambda>") else ""
    return f"{getattr(function, '__module__', None)}.{name}{line}"
