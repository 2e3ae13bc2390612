"""A function as the judge."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fastrl.rewards.judges.base import Give, GradualJudge, Hangs, Pair, checked, name_of
from fastrl.rewards.scoring import RewardError, checked_timeout
from fastrl.user_code.calling import Call, Caller, Outcome, TimedOut, finished
from fastrl.user_code.outages import retrying

CONCURRENT_CALLS = 32


class FunctionJudge(GradualJudge):
    """`function(prompt, a, b)`, plain or async, returns the probability that `a` is better, or None.

    Each call has `timeout` seconds, and up to 32 async ones run at once.
    """

    def __init__(
        self, function: Callable[..., Any], source: str | None = None, timeout: float | None = None
    ) -> None:
        self.function, self.source = function, source or name_of(function)
        self.timeout = checked_timeout(timeout)
        self._caller = Caller("fastrl-judge")
        self._hangs = Hangs(function, self.source)
        try:
            inspect.signature(function).bind("prompt", "a", "b")
        except TypeError as error:
            raise ValueError(
                f"judge {self.source} must take (prompt, a, b): {error}. "
                'To judge with a reward function, put "reward:" before its name'
            ) from error

    def label(self, pairs: Sequence[Pair], give: Give) -> None:
        running: dict[Call, int] = {}
        failures: list[RewardError] = []

        def collect(wait: bool) -> None:
            for call in finished(running, wait):
                index = running.pop(call)
                outcome = call.wait() if failures else self._retried(call, pairs[index])
                try:
                    give(index, self._result(outcome, pairs[index]))
                except RewardError as error:
                    failures.append(error)

        try:
            for index, pair in enumerate(pairs):
                running[call := self._start(pair)] = index
                call.wait_unless_async()
                collect(wait=len(running) >= CONCURRENT_CALLS)
                if failures:
                    break
            while running:  # after a failure too: these labels are paid for
                collect(wait=True)
        finally:
            for call in running:
                call.abandon()
        if failures:
            raise failures[0]

    def _start(self, pair: Pair) -> Call:
        arguments = copy.deepcopy((pair.prompt, pair.a, pair.b))  # the function may edit them
        return self._caller.start(f"judge {self.source}", self.function, arguments, seconds=self.timeout)

    def _retried(self, call: Call, pair: Pair) -> Outcome:
        return retrying(lambda: self._start(pair).wait(), call.wait())

    def _result(self, outcome: Outcome, pair: Pair) -> float | None:
        self._hangs.asked += 1
        if self._hangs.skips(outcome, pair):
            return None
        if (error := outcome.error) is not None:
            fault = str(error) if isinstance(error, TimedOut) else f"raised {type(error).__name__}: {error}"
            raise RewardError(
                f"judge {self.source} {fault}, on {pair.a!r:.100} against {pair.b!r:.100}"
            ) from error
        return checked(self.source, outcome.value)
