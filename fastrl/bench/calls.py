"""Times a function in this process."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastrl.bench import memory
from fastrl.bench.case import Outputs

SHORTEST_TURN = 0.02  # seconds; a quicker call is repeated to fill it
LONG_CALL = 0.5  # seconds; the page faults that weighing adds to such a call are lost in it


@dataclass
class Calls:
    function: Callable[[], Any]
    device: str
    digest: Callable[[Any], Outputs] = dict  # from what the function returns; not timed
    _repeats: int = 0
    _peak: int | None = None

    def warm_up(self) -> Outputs:
        return self.digest(self.function())

    def turn(self) -> float:
        if not self._repeats:
            seconds = self._weigh()
            self._repeats = 1
            if seconds >= LONG_CALL:
                return seconds
            self._repeats = math.ceil(SHORTEST_TURN / self._time(3 if seconds < SHORTEST_TURN else 1))
        if self._repeats > 1:
            self.function()  # the last contender left its own data in the caches
        return self._time(self._repeats)

    def finish(self) -> int | None:
        return self._peak

    def _time(self, repeats: int) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self.function()
        self._synchronize()
        return (time.perf_counter() - start) / repeats

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _weigh(self) -> float:
        """One call, noting the most memory that it adds to its inputs."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before, seconds = torch.cuda.memory_allocated(), self._time(1)
            self._peak = torch.cuda.max_memory_allocated() - before
            return seconds
        memory.return_freed()
        if not memory.reset_peak(os.getpid()):
            return self._time(1)
        before, seconds = memory.peak(os.getpid()), self._time(1)
        self._peak = max(0, memory.peak(os.getpid()) - before)
        return seconds
