"""Steps as CUDA graphs: one capture for each padded shape, then one launch a step."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastrl.engine.gpu_step import Shape


class Graphs:
    """Holds no reference to the runner: in a cycle, a deleted engine would keep its GPU memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._cache_address = 0
        self.captured: dict[Shape, torch.cuda.CUDAGraph] = {}
        self.captures = self.replays = 0

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Graphs hold the cache's address, so they last for as long as it comes back at the same one.

        torch reuses a freed block only on the stream that allocated it. On ours, no optimiser state settles
        in a released cache and pins it: the block returns whole, or goes to the driver if training needs it.
        """
        with torch.cuda.stream(self._stream):
            cache = torch.empty(shape, dtype=dtype, device=self._device)
        if cache.data_ptr() != self._cache_address:
            self.captured.clear()
            self._cache_address = cache.data_ptr()
        return cache

    def run(self, forward: Callable[[Shape], None], shape: Shape) -> None:
        if shape in self.captured:
            self.captured[shape].replay()
            self.replays += 1
            return
        # This run is the step. It also compiles kernels and sets cuBLAS up, which a capture may not do. It is
        # not on our stream, whose cuBLAS workspace must come from the graphs' pool: torch frees it when any
        # graph of the stream dies, as after an interrupted capture, and only the pool keeps it for the rest.
        forward(shape)
        self.captured[shape] = self._capture(forward, shape)
        self.captures += 1

    def _capture(self, forward: Callable[[Shape], None], shape: Shape) -> torch.cuda.CUDAGraph:
        # Graphs share a pool, as nothing in it outlives a replay. A pool dies with its last graph.
        pool = next((graph.pool() for graph in self.captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which would empty the allocator's cache for the learner to fill again.
        with _no_garbage_collection(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                forward(shape)
            finally:
                graph.capture_end()
        return graph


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
