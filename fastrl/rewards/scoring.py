"""Run reward functions on a batch, check what they return, and add it up."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from fastrl.rewards.arguments import Batch, TrainerState, select
from fastrl.types import Problem, Prompt
from fastrl.user_code.calling import Call, Caller, Outcome, Remote, TimedOut
from fastrl.user_code.outages import as_outage, retrying
from fastrl.user_code.worker import Killed, hung

MAX_REWARD = 3.4e38  # beyond it a reward is inf in float32
SEARCH_SECONDS = 2.0  # spent on finding the completion that a function fails on


class RewardError(RuntimeError):
    """A reward function failed. Scoring that as 0 would train the model on the failure."""


@dataclass(frozen=True)
class Scores:
    """One value a completion, with None where no function applied."""

    total: list[float | None]
    by_function: dict[str, list[float | None]]  # unweighted
    metrics: dict[str, float] = field(default_factory=dict)  # the mean of each name given to `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # the columns given to `log_extra`
    lost: dict[int, str] = field(default_factory=dict)  # why, for each completion that a function hung on


class Scorer:
    """The weighted sum of reward functions. `timeout` is in seconds, for one function on one batch."""

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        weights: Sequence[float] | None = None,
        timeout: float | None = None,
    ) -> None:
        if not functions:
            raise ValueError("at least one reward function is needed")
        self.weights = [1.0] * len(functions) if weights is None else [float(w) for w in weights]
        if len(self.weights) != len(functions):
            raise ValueError(f"{len(self.weights)} reward weights for {len(functions)} reward functions")
        if not all(map(math.isfinite, self.weights)):
            raise ValueError(f"reward weights must be finite, not {self.weights}")
        self.timeout = checked_timeout(timeout)
        self.functions: dict[str, Callable[..., Any]] = {}
        for function in functions:
            if not callable(function):
                raise ValueError(f"a reward function must be callable, not {function!r}")
            self.functions[_unique_name(function, self.functions)] = function
        self._caller = Caller("fastrl-reward")

    def score(
        self,
        problems: Sequence[Problem],
        texts: Sequence[Prompt],
        token_ids: Sequence[list[int]],
        step: int = 0,
        max_steps: int = 0,
        groups: Sequence[int] | None = None,
    ) -> Scores:
        """Score completions; the three sequences have one entry for each. Raises RewardError."""
        if not len(problems) == len(texts) == len(token_ids):
            raise ValueError(f"{len(problems)} problems, {len(texts)} texts and {len(token_ids)} id lists")
        if not problems:
            return Scores([], {name: [] for name in self.functions})
        groups = range(len(problems)) if groups is None else groups
        batch = Batch(problems, texts, token_ids, TrainerState(step, max_steps), groups)
        calls: dict[str, Call] = {}
        lost: dict[int, str] = {}
        try:
            for name in self.functions:  # start all before waiting for any, so that async ones overlap
                calls[name] = self._start(name, batch)
                calls[name].wait_unless_async()
            by_function = {name: self._finish(name, batch, call, lost) for name, call in calls.items()}
        finally:
            for call in calls.values():
                call.abandon()
        rows = enumerate(zip(*by_function.values(), strict=True))
        total = [None if index in lost else self._total(row) for index, row in rows]
        metrics = {name: fmean(values) for name, values in batch.log.metrics.items()}
        return Scores(total, by_function, metrics, batch.log.extras, lost)

    def _total(self, rewards: Sequence[float | None]) -> float | None:
        terms = [w * reward for w, reward in zip(self.weights, rewards, strict=True) if reward is not None]
        return sum(terms) if terms else None

    def _start(self, name: str, batch: Batch) -> Call:
        function = self.functions[name]
        arguments, lacking = select(function, batch.arguments())
        if lacking:
            raise RewardError(
                f"reward function {name} needs {', '.join(map(repr, lacking))}, which the data lacks. "
                f"Besides prompts, completions and completion_ids, it can have the columns {batch.columns()}"
                + ("; name the answer's column with --answer-column" if "answer" in lacking else "")
            )
        return self._caller.start(f"reward function {name}", function, kwargs=arguments, seconds=self.timeout)

    def _outcome(self, name: str, batch: Batch, started: Call | None = None) -> Outcome:
        return retrying(lambda: self._start(name, batch).wait(), started.wait() if started else None)

    def _finish(self, name: str, batch: Batch, call: Call, lost: dict[int, str]) -> list[float | None]:
        outcome = self._outcome(name, batch, call)
        if not (isinstance(self.functions[name], Remote) and hung(outcome)):
            return self._checked(name, batch, outcome)
        if (hanging := self._hanging(name, batch)) is None:
            return self._checked(name, batch, outcome)
        # All the rest in one call, as a function may weigh completions against each other.
        kept = [index for index in range(len(batch.texts)) if index not in hanging]
        rest = batch.only(*kept)
        rewards = self._checked(name, rest, self._outcome(name, rest))

        def spread(column: Sequence[Any]) -> list[Any]:
            return list(map(dict(zip(kept, column, strict=False)).get, range(len(batch.texts))))

        batch.log.extras.update({column: spread(values) for column, values in rest.log.extras.items()})
        for metric, values in rest.log.metrics.items():
            batch.log.metrics[metric] += values
        if hanging:
            lost |= dict.fromkeys(
                hanging, f"RewardError: reward function {name} hung or crashed on its group"
            )
            where = batch.problems[hanging[0]].source
            message = f"fastrl: {len(hanging)} episodes were lost, as reward function {name} hung or crashed"
            warnings.warn(message + (f" (first on {where})" if where else ""), RuntimeWarning, stacklevel=3)
        return spread(rewards)

    def _hanging(self, name: str, batch: Batch) -> list[int] | None:
        """The completions of the groups that hang on their own, or None if too many do to go on."""
        members: dict[int, list[int]] = {}
        for index, group in enumerate(batch.groups):
            members.setdefault(group, []).append(index)
        hanging = []
        for tried, indices in enumerate(members.values(), 1):
            if len(members) == 1 or hung(self._start(name, batch.only(*indices)).wait()):
                hanging.append(indices)
            if len(hanging) == len(members) or len(hanging) > max(2, tried // 4):
                return None
        return [index for indices in hanging for index in indices]

    def _checked(self, name: str, batch: Batch, outcome: Outcome) -> list[float | None]:
        if (error := outcome.error) is None:
            return _rewards(name, batch, outcome.value)
        if isinstance(error, TimedOut):
            raise RewardError(
                f"reward function {name} timed out after {self.timeout:g} s on {len(batch.texts)} "
                "completions; --reward-timeout sets the limit"
            )
        if isinstance(error, Killed):
            raise RewardError(f"{error}: it timed out or crashed; --reward-timeout sets the limit")
        where = "" if as_outage(error) else self._locate(name, batch, error)
        if "string indices" in str(error) and isinstance(batch.problems[0].prompt, str):
            where += ". Completions are chat messages only if the data's prompts are; here they are strings"
        raise RewardError(f"reward function {name} raised {_show(error)}{where}") from error

    def _locate(self, name: str, batch: Batch, error: BaseException) -> str:
        """Name the first completion that gives the same error on its own."""
        give_up = time.monotonic() + SEARCH_SECONDS
        for index in range(len(batch.texts)):
            if time.monotonic() > give_up or hung(alone := self._start(name, batch.only(index)).wait()):
                break
            if _show(alone.error) == _show(error):
                return f", on {batch.describe(index)}"
        return ""


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"the reward timeout must be a positive number of seconds, not {timeout}")
    return timeout


def _show(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _unique_name(function: Callable[..., Any], taken: Mapping[str, Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    candidates = [name] + [f"{name}_{number}" for number in range(2, len(taken) + 2)]
    return next(candidate for candidate in candidates if candidate not in taken)


def _rewards(name: str, batch: Batch, result: Any) -> list[float | None]:
    count = len(batch.texts)
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardError(f"reward function {name} returned {result!r:.80}, not a list of {count} rewards")
    if len(values) != count:
        raise RewardError(f"reward function {name} returned {len(values)} rewards for {count} completions")
    rewards: list[float | None] = []
    for index, value in enumerate(values):
        reward = None if value is None else _as_float(value)
        if reward is not None and not abs(reward) <= MAX_REWARD:
            raise RewardError(
                f"reward function {name} returned {value!r:.80} for {batch.describe(index)}. "
                "A reward is a finite number, or None where the function does not apply"
            )
        rewards.append(reward)
    return rewards


def _as_float(value: Any) -> float:
    """NaN for whatever is not one real number, digits in a string included."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
