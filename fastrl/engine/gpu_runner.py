"""Starts steps on a GPU and reads them later: one copy to the device, one graph replay and one copy back."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch

from fastrl.engine import draws
from fastrl.engine.cache import PAGES, WINDOW_PAGES, Sizes
from fastrl.engine.gpu_cache import GpuCache, gpu_layout
from fastrl.engine.gpu_decoder import GpuDecoder
from fastrl.engine.gpu_step import Results, Shape, StepBuffer
from fastrl.engine.gpu_workspace import Workspace
from fastrl.engine.graphs import Graphs
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Draw, Reading
from fastrl.engine.routing import Routing, routing_shape
from fastrl.engine.step import Step
from fastrl.engine.weights import Weights
from fastrl.models.spec import DecoderSpec
from fastrl.models.working import WorkingWeights

MAX_ROWS = 2048  # enough to keep the products at their full rate


def _largest(max_batch: int) -> Shape:
    return Shape.of(max(MAX_ROWS, max_batch), max_batch, prefill=True)


def workspace_bytes(spec: DecoderSpec, max_batch: int, dtype: torch.dtype = torch.bfloat16) -> int:
    """What an engine keeps on a GPU besides its weights and its cache."""
    return Workspace(spec, _largest(max_batch), dtype, torch.device("meta")).nbytes


class _Staging:
    """The host's memory for one step. There are two, so that one is written while the other's step runs."""

    def __init__(self, decoder: GpuDecoder, largest: Shape) -> None:
        pinned, host = decoder.logits.is_cuda, torch.device("cpu")
        self.inputs = StepBuffer(largest, decoder.sizes, decoder.width, host, pinned)
        self.results = results = Results(largest, routing_shape(decoder.spec), host, pinned)
        self.tokens, self.logp, self.routing = (
            x.numpy() for x in (results.tokens, results.logp, results.routing)
        )
        self.done = torch.cuda.Event() if pinned else None

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()


class GpuRunner:
    max_rows = MAX_ROWS
    overlaps = True
    decoder: GpuDecoder

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights | WorkingWeights,
        max_batch: int,
        backend: str | None = None,
    ) -> None:
        self.spec, self.weights = spec, weights
        self.dtype, self.device = weights.embedding.dtype, weights.embedding.device
        self.layout = gpu_layout(spec, self.dtype)
        self.routing: Routing | None = None
        self._largest, self._backend = _largest(max_batch), backend
        self.cache: Any = None
        self.graphs: Graphs | None = None
        self._staging: list[_Staging] = []

    def default_budget(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] // 2

    def reserve(self, sizes: Sizes) -> None:
        """Buffers and graphs are kept for as long as the sizes are the same."""
        if not self._staging or self.decoder.sizes != sizes:
            self._staging = []
            if self.graphs:
                self.graphs.captured.clear()
            self.decoder = GpuDecoder(
                self.spec, self.weights, self.layout, sizes, self._largest, self._backend
            )
            if (routing := routing_shape(self.spec))[0]:
                self.routing = Routing(sizes.pages, routing)
            # The reference reads tensors back to the host, which a graph cannot hold.
            if self.device.type == "cuda" and "reference" not in self.decoder.backends.values():
                self.graphs = self.graphs or Graphs(self.device)
            self._staging = [_Staging(self.decoder, self._largest) for _ in range(2)]
        shape = (self.layout.total_bytes(sizes) // self.dtype.itemsize,)
        self.cache = (
            self.graphs.allocate_cache(shape, self.dtype)
            if self.graphs
            else torch.empty(shape, dtype=self.dtype, device=self.device)
        )

    def release(self) -> None:
        # The allocator does not know that a step may still be writing the cache.
        for staging in self._staging:
            staging.wait()
        self.cache = None

    def run(self, plan: Plan) -> Reading:
        self._staging.reverse()
        (staging, previous), decoder = self._staging, self.decoder
        step, samples = Step.of(plan, decoder.sizes), plan.draws
        staging.wait()  # it is long done, unless its step was dropped
        shape, words = staging.inputs.write(plan, step)
        on_device = torch.cuda.device(self.device) if staging.done else contextlib.nullcontext()
        with on_device, torch.autocast(self.device.type, enabled=False):
            if previous.done:  # in case the caller has changed streams
                previous.done.wait()
            decoder.inputs.words[:words].copy_(staging.inputs.words[:words], non_blocking=True)
            if plan.copies or plan.window_copies or plan.state_copies:
                self._copy(plan)
            forward = functools.partial(decoder.forward, self.cache)
            if self.graphs:
                self.graphs.run(forward, shape)
            else:
                forward(shape)
            results = decoder.results
            tops = draws.refine(decoder.logits, samples, step.counters, results.tokens, results.logp)
            staging.results.used(plan.rows).copy_(results.used(plan.rows), non_blocking=True)
            if staging.done:
                staging.done.record()

        def read() -> Iterable[Draw]:
            staging.wait()
            if self.routing:
                self.routing.record(plan, step, staging.routing[: plan.rows])
            tokens, logp = (part[: len(samples)].tolist() for part in (staging.tokens, staging.logp))
            return zip(samples, tokens, logp, draws.by_draw(tops, len(samples)), strict=True)

        return read

    def _copy(self, plan: Plan) -> None:
        cache, sent = GpuCache(self.cache, self.layout, self.decoder.sizes), self.decoder.inputs.fields
        if plan.copies:
            cache.copy_pages(PAGES, sent["copies"][: len(plan.copies)])
        if plan.window_copies:
            cache.copy_pages(WINDOW_PAGES, sent["window_copies"][: len(plan.window_copies)])
        for source, target in plan.state_copies:
            cache.copy_state(source, target)
