"""Decode steps as CUDA graphs: one capture for each padded shape, then one launch a step."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl.engine.gpu_step import GpuStep

Forward = Callable[[GpuStep], tuple[Tensor, Tensor]]


class Graphs:
    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._pool = torch.cuda.graph_pool_handle()  # shared: outputs are read before the next replay
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, GpuStep, tuple[Tensor, Tensor]]] = {}

    def run(self, step: GpuStep) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(self._device):
            if step.page_table.shape not in self._captured:
                self._capture(step)
            graph, inputs, outputs = self._captured[step.page_table.shape]
            for fixed, fresh in zip(inputs, step, strict=True):
                fixed.copy_(fresh, non_blocking=True)
            graph.replay()
        return outputs

    def _capture(self, step: GpuStep) -> None:
        inputs = step.to(self._device)
        # A first run compiles kernels and sets cuBLAS up, which a capture may not do. Running a step twice
        # is harmless: it writes the same keys and values to the same slots.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._forward(inputs)
        self._captured[step.page_table.shape] = (graph, inputs, outputs)
