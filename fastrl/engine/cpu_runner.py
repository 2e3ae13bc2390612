"""Runs a step on the CPU, in one native call."""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.engine.scheduler import Plan
from fastrl.engine.step import Step
from fastrl.engine.weights import DenseStack, Stack, Weights
from fastrl.models.architecture import NORMS, PROJECTIONS, Architecture
from fastrl.ops import backends
from fastrl.reference.paged import PAGE_SIZE

CPU = torch.device("cpu")


def _allocate(cpu: Any, *shape: int, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    cpu.native.expect_to_fill(tensor, tensor.nbytes)
    return tensor


class PackedStack:
    """Matrices cut into panels of a few outputs each, as csrc/cpu/packed_linear.h reads them."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, cpu: Any) -> None:
        layers, self.outputs, self.inputs = shape
        self.cpu, self.kernels = cpu, cpu.active
        self.per_word, width = 4 // dtype.itemsize, self.kernels.panel_width
        panels, depth = -(-self.outputs // width), -(-self.inputs // self.per_word)
        self.data = _allocate(cpu, layers, panels, depth, width, self.per_word, dtype=dtype)
        self.scales = (
            _allocate(cpu, layers, panels * width, dtype=torch.float32).zero_()
            if dtype == torch.int8
            else None
        )

    def write(self, layer: int, tensor: Tensor) -> None:
        source = self.data.dtype if self.scales is None else torch.float32
        matrix = tensor.detach().to(CPU, source).contiguous()
        if spare := -self.inputs % self.per_word:
            matrix = functional.pad(matrix, (0, spare))
        elif matrix.storage_offset() % self.per_word:
            matrix = matrix.clone()
        if self.scales is not None:
            floats, matrix = matrix, torch.empty_like(matrix, dtype=torch.int8)
            self.kernels.quantize_weight(self.cpu.threads(), floats, matrix, self.scales[layer])
        self.kernels.pack_weight(self.cpu.threads(), matrix.view(torch.float32), self.data[layer])

    def read(self, layer: int) -> Tensor:
        matrix = self.data[layer].transpose(1, 2).flatten(2).flatten(0, 1)
        if self.scales is not None:
            matrix = matrix * self.scales[layer, :, None]
        return matrix[: self.outputs, : self.inputs]


class CpuRunner:
    max_rows = 1024

    def __init__(
        self, architecture: Architecture, shapes: Mapping[str, torch.Size], dtype: torch.dtype
    ) -> None:
        self.cpu: Any = backends.kernels("cpu")
        self.kernels = self.cpu.active  # the layout of the weights belongs to one instruction set
        self.architecture = architecture

        def allocate(key: str, shape: tuple[int, ...]) -> Stack:
            return (
                PackedStack(shape, dtype, self.cpu)
                if len(shape) == 3
                else DenseStack(shape, torch.float32, CPU)
            )

        self.weights = Weights(architecture, shapes, allocate)
        padded_head = -(-architecture.head_size // self.kernels.lanes) * self.kernels.lanes
        self.page_shape = (len(architecture.windows), architecture.kv_heads, 2, PAGE_SIZE * padded_head)
        self.page_bytes = 4 * torch.Size(self.page_shape).numel()
        self.rotation = architecture.rotation(torch.arange(architecture.context, device=CPU))
        self.release()

    @staticmethod
    def default_budget() -> int:
        """Only the pages in use are backed by memory."""
        return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, 16 << 30)

    def reserve(self, pages: int) -> None:
        self.cache: Any = _allocate(self.cpu, pages, *self.page_shape, dtype=torch.float32)
        stacks: dict[str, Any] = self.weights.stacks
        data = {key: stack.data for key, stack in stacks.items()}
        fields = vars(self.architecture) | {key: data.get(key) for key in (*NORMS, "final_norm")}
        for key in (*PROJECTIONS, "embedding", "head"):
            fields[key] = SimpleNamespace(
                panels=data[key], scales=stacks[key].scales, bias=data.get(f"{key}_bias")
            )
        fields["windows"] = torch.tensor(self.architecture.windows, dtype=torch.int32, device=CPU)
        self.decoder = self.cpu.native.Decoder(
            SimpleNamespace(**fields, rotation=self.rotation, cache=self.cache)
        )

    def release(self) -> None:
        self.cache = self.decoder = None
        self.logits: Tensor | None = None

    def run(self, plan: Plan) -> tuple[list[int], list[float]]:
        for source, copy in plan.copies:
            self.cache[copy] = self.cache[source]
        tokens = torch.empty(len(plan.draws), dtype=torch.int64, device=CPU)
        logp = torch.empty_like(tokens, dtype=torch.float32)
        step = self.cpu.native.Step(Step.of(plan))
        self.kernels.decode(self.cpu.threads(), self.decoder, step, self._logits(len(tokens)), tokens, logp)
        return tokens.tolist(), logp.tolist()

    def _logits(self, draws: int) -> Tensor:
        """Kept between steps, since fresh pages are slow. The padding spreads rows over the cache's sets."""
        vocab = self.architecture.vocab
        if self.logits is None or len(self.logits) < draws:
            self.logits = _allocate(self.cpu, draws, -(-vocab // 32) * 32 + 16, dtype=torch.float32)
        return self.logits[:draws, :vocab]
