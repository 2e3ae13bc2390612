"""The scheduler and a runner, joined."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl.engine.cpu_runner import CpuRunner, PackedStack
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.requests import Draw, Sample
from fastrl.engine.scheduler import Scheduler, pages_for
from fastrl.reference.paged import PAGE_SIZE


class NativeCore:
    def __init__(self, runner: CpuRunner | GpuRunner, max_batch: int, cache_bytes: int | None) -> None:
        budget = runner.default_budget() if cache_bytes is None else cache_bytes
        if budget < runner.page_bytes:
            raise ValueError(f"cache_bytes is {budget}, but one page of this model takes {runner.page_bytes}")
        pages = min(budget // runner.page_bytes, max_batch * pages_for(runner.architecture.context))
        self.runner = runner
        self.scheduler = Scheduler(pages, max_batch, runner.max_rows)
        self.capacity = pages * PAGE_SIZE + 1  # the last token drawn needs no slot

    def add(self, sample: Sample) -> None:
        self.scheduler.add(sample)

    def remove(self, samples: set[Sample]) -> None:
        self.scheduler.remove(samples)

    def step(self) -> list[Draw]:
        if self.runner.cache is None:
            self.runner.reserve(self.scheduler.pages.count)
        plan = self.scheduler.plan()
        tokens, logprobs = self.runner.run(plan)
        return list(zip((sample for sample, _ in plan.draws), tokens, logprobs, strict=True))

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.runner.weights.load(tensors)

    def weight_memory(self) -> list[Tensor]:
        """Flat float32 views of the CPU's matrices. Whoever writes to them must `load` every weight again."""
        stacks = dict.fromkeys(self.runner.weights.stacks.values())  # a tied one is there twice
        return [
            stack.data.flatten().view(torch.float32) for stack in stacks if isinstance(stack, PackedStack)
        ]

    def reset(self) -> None:
        self.scheduler.reset()

    def clear(self) -> None:
        self.scheduler.reset()
        self.scheduler.waiting.clear()

    def release(self) -> None:
        self.reset()
        self.runner.release()
