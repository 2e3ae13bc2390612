"""The scheduler and a runner, joined."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from fastrl import limits
from fastrl.engine.cpu_runner import CpuRunner
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.requests import Draw, Reading, Sample
from fastrl.engine.scheduler import Scheduler
from fastrl.engine.weights import Weights


class NativeCore:
    """A runner that `overlaps` is given the next step before the last is read, so it never waits for Python.

    That step assumes that no sample stops. The rows of those that do are wasted, and their draws dropped.
    """

    def __init__(self, runner: CpuRunner | GpuRunner, max_batch: int, cache_bytes: int | None) -> None:
        budget = runner.default_budget() if cache_bytes is None else cache_bytes
        self.runner = runner
        self.scheduler = Scheduler(runner.layout.sizes(budget, max_batch), max_batch, runner.max_rows)
        self._ahead: Reading | None = None

    @property
    def capacity(self) -> int:
        return self.scheduler.sizes.capacity

    @property
    def max_batch(self) -> int:
        return self.scheduler.max_batch

    def add(self, sample: Sample) -> None:
        self.scheduler.add(sample)

    def remove(self, samples: Iterable[Sample]) -> None:
        self.scheduler.remove(samples)

    def step(self) -> list[Draw]:
        read = self._ahead or self._start()
        self._ahead = self._start() if self.runner.overlaps else None
        running, waiting = self.scheduler.running, self.scheduler.waiting
        return [draw for draw in read() if draw[0] in running or draw[0] in waiting] if read else []

    def _start(self) -> Reading | None:
        if self.runner.cache is None:
            self._reserve()
        plan = self.scheduler.plan()
        return self.runner.run(plan) if plan.rows else None

    def _reserve(self) -> None:
        """If memory has run out, the cache is halved for good, for as long as each waiting sample fits."""
        layout, scheduler = self.runner.layout, self.scheduler
        planned = scheduler.sizes
        while True:
            try:
                self.runner.reserve(scheduler.sizes)
                break
            except (RuntimeError, MemoryError) as error:
                half = max(layout.total_bytes(scheduler.sizes) // 2, sum(layout.bytes))
                sizes = layout.sizes(half, scheduler.max_batch)
                fits = all(sample.limit <= sizes.capacity for sample in scheduler.waiting)
                if not (limits.is_out_of_memory(error) and fits and sizes != scheduler.sizes):
                    scheduler.resize(planned)
                    raise
                scheduler.resize(sizes)
        if scheduler.sizes != planned:
            before, after = (f"{layout.total_bytes(x) / 2**30:.3g} GiB" for x in (planned, scheduler.sizes))
            message = f"fastrl: there is no memory for a cache of {before}, so it is now {after}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def routing(self, sample: Sample) -> np.ndarray | None:
        """Of a sample that the last step drew for."""
        return self.runner.routing.of(sample) if self.runner.routing else None

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        assert isinstance(self.runner.weights, Weights)
        self.runner.weights.load(tensors)

    def suspend(self) -> list[Tensor]:
        """The CPU's matrices as flat float32. Whoever writes to that must `load` every weight again."""
        if isinstance(self.runner, GpuRunner):  # its cache stays, because graphs hold the address
            self.reset()
            return []
        self.release()
        return [self.runner.matrix_memory] if isinstance(self.runner.weights, Weights) else []

    def reset(self) -> None:
        self._ahead = None
        self.scheduler.reset()

    def forget(self) -> None:
        self.reset()
        if isinstance(self.runner, CpuRunner):
            self.runner.forget()

    def clear(self) -> None:
        self.reset()
        self.scheduler.waiting.clear()

    def release(self) -> None:
        self.reset()
        self.runner.release()
