"""A function as the judge."""

import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from fastrl.rewards.judges.base import Give, GradualJudge, Pair, checked, name_of
from fastrl.rewards.scoring import RewardError
from fastrl.user_code.calling import Caller

CONCURRENT_CALLS = 32


class FunctionJudge(GradualJudge):
    """`function(prompt, a, b)`, plain or async, returns the probability that `a` is better, or None."""

    def __init__(self, function: Callable[..., Any], source: str | None = None) -> None:
        self.function, self.source = function, source or name_of(function)
        self._caller = Caller()
        try:
            inspect.signature(function).bind("prompt", "a", "b")
        except TypeError as error:
            raise ValueError(
                f"judge {self.source} must take (prompt, a, b): {error}. "
                'To judge with a reward function, put "reward:" before its name'
            ) from error

    def label(self, pairs: Sequence[Pair], give: Give) -> None:
        running: dict[Future[Any], int] = {}
        failures: list[RewardError] = []

        def collect(timeout: float | None) -> None:
            for future in wait(running, timeout, FIRST_COMPLETED).done:
                index = running.pop(future)
                try:
                    give(index, self._result(future, pairs[index]))
                except RewardError as error:
                    failures.append(error)

        try:
            for index, pair in enumerate(pairs):
                running[self._start(pair)] = index
                collect(0 if len(running) < CONCURRENT_CALLS else None)
                if failures:
                    break
            while running:  # after a failure too: these labels are paid for
                collect(None)
        finally:
            for future in running:
                future.cancel()
        if failures:
            raise failures[0]

    def _start(self, pair: Pair) -> Future[Any]:
        arguments = copy.deepcopy((pair.prompt, pair.a, pair.b))  # the function may edit them
        future = self._caller.start(lambda: self.function(*arguments), threaded=False)
        return future if future.exception() else self._caller.resume(future.result())

    def _result(self, future: Future[Any], pair: Pair) -> float | None:
        if (error := future.exception()) is not None:
            raise RewardError(
                f"judge {self.source} raised {type(error).__name__}: {error}, "
                f"on {pair.a!r:.100} against {pair.b!r:.100}"
            ) from error
        return checked(self.source, future.result())
