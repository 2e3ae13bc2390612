"""Decode steps as CUDA graphs: one capture for each padded shape, then one launch a step."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastrl.engine.gpu_step import GpuStep

Forward = Callable[[GpuStep], tuple[Tensor, Tensor]]


class Graphs:
    """Holds no reference to the runner: in a cycle, a deleted engine would keep its GPU memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._cache_address = 0
        self._captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, GpuStep, tuple[Tensor, Tensor]]] = {}

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Graphs hold the cache's address, so they last for as long as it comes back at the same one.

        torch reuses a freed block only on the stream that allocated it. On ours, no optimiser state settles
        in a released cache and pins it: the block returns whole, or goes to the driver if training needs it.
        """
        with torch.cuda.stream(self._stream):
            cache = torch.empty(shape, dtype=dtype, device=self._device)
        if cache.data_ptr() != self._cache_address:
            self._captured.clear()
            self._cache_address = cache.data_ptr()
        return cache

    def run(self, forward: Forward, step: GpuStep) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(self._device):
            if step.page_table.shape not in self._captured:
                self._capture(forward, step)
            graph, inputs, outputs = self._captured[step.page_table.shape]
            for fixed, fresh in zip(inputs, step, strict=True):
                fixed.copy_(fresh, non_blocking=True)
            graph.replay()
        return outputs

    def _capture(self, forward: Forward, step: GpuStep) -> None:
        inputs = step.to(self._device)
        # A first run compiles kernels and sets cuBLAS up, which a capture may not do. Running a step twice
        # is harmless: it writes the same keys and values to the same slots.
        # Not on our stream, whose cuBLAS workspace must come from the graphs' pool: torch frees it when any
        # graph of the stream dies, as after an interrupted capture, and only the pool keeps it for the rest.
        forward(inputs)
        # Graphs share a pool, as outputs are read before the next replay. A pool dies with its last graph.
        pool = next((graph.pool() for graph, _, _ in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection(), torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            outputs = forward(inputs)
        self._captured[step.page_table.shape] = (graph, inputs, outputs)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting some other, dead graph would be a CUDA call that spoils the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
