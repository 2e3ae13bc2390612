"""The fallback for other architectures: transformers computes the logits, and our kernel samples them."""

import inspect
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrl.engine.requests import Draw, Sample
from fastrl.engine.step import draw_inputs
from fastrl.models.loading import Model
from fastrl.ops import backends


@dataclass
class Cohort:
    """Samples of one length, which need no padding: not every architecture honours a mask."""

    samples: list[Sample]
    cache: Any = None


class TransformersCore:
    capacity = math.inf

    def __init__(self, model: Model, max_batch: int) -> None:
        self.model, self.max_batch = model, max_batch
        self.waiting: deque[Sample] = deque()
        self.cohorts: list[Cohort] = []
        accepted = inspect.signature(model.forward).parameters
        # A forward swallows a keyword that it does not know, and would then forget the context.
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), None)
        # Some models need a cached step's position. RoBERTa's kind counts from an offset of its own.
        counts_itself = any(hasattr(part, "create_position_ids_from_input_ids") for part in model.modules())
        self.takes_positions = "position_ids" in accepted and not counts_itself
        self.options: dict[str, Any] = {"use_cache": self.cache_name is not None}
        if "logits_to_keep" in accepted:
            self.options["logits_to_keep"] = 1

    def add(self, sample: Sample) -> None:
        self.waiting += [sample, *sample.forks]
        sample.forks = []

    def remove(self, samples: set[Sample]) -> None:
        self.waiting = deque(sample for sample in self.waiting if sample not in samples)
        for cohort in self.cohorts:
            kept = [row for row, sample in enumerate(cohort.samples) if sample not in samples]
            if cohort.cache is not None and 0 < len(kept) < len(cohort.samples):
                cohort.cache.reorder_cache(torch.tensor(kept, device=self.model.device))
            cohort.samples = [cohort.samples[row] for row in kept]
        self.cohorts = [cohort for cohort in self.cohorts if cohort.samples]

    def step(self) -> list[Draw]:
        room = self.max_batch - sum(len(cohort.samples) for cohort in self.cohorts)
        newcomers: dict[int, Cohort] = {}
        # Waiting for room keeps cohorts large, where one newcomer for each leaver would make them tiny.
        for _ in range(min(room, len(self.waiting)) if 2 * room >= self.max_batch else 0):
            sample = self.waiting.popleft()
            newcomers.setdefault(len(sample.tokens), Cohort([])).samples.append(sample)
        self.cohorts += newcomers.values()

        samples = [sample for cohort in self.cohorts for sample in cohort.samples]
        logits = torch.cat([self._logits(cohort) for cohort in self.cohorts])
        inputs = (tensor.to(logits.device) for tensor in draw_inputs(samples))
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        logp = torch.empty_like(tokens, dtype=torch.float32)
        backends.kernels(backends.choose("sample", None, logits)).sample(logits, *inputs, tokens, logp)
        return list(zip(samples, tokens.tolist(), logp.tolist(), strict=True))

    def _logits(self, cohort: Cohort) -> Tensor:
        rows = [sample.tokens if cohort.cache is None else sample.tokens[-1:] for sample in cohort.samples]
        ids = torch.tensor(rows, device=self.model.device)
        if cohort.cache is None:  # without a mask, some models take a padding id for padding
            context = {"attention_mask": torch.ones_like(ids)}
        else:
            context = {str(self.cache_name): cohort.cache}
            if self.takes_positions:
                context["position_ids"] = torch.full_like(ids, len(cohort.samples[0].tokens) - 1)
        with torch.autocast(ids.device.type, enabled=False):
            output = self.model(input_ids=ids, return_dict=True, **context, **self.options)
        cache = output.get(self.cache_name)
        cohort.cache = cache if hasattr(cache, "reorder_cache") else None  # or compute it all again each step
        return output.logits[:, -1]

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.model.state_dict()
        for name, tensor in tensors.items():
            own[name].copy_(tensor.detach())

    def weight_memory(self) -> list[Tensor]:
        return []

    def reset(self) -> None:
        self.waiting.extendleft(reversed([sample for cohort in self.cohorts for sample in cohort.samples]))
        self.cohorts = []

    def clear(self) -> None:
        self.waiting, self.cohorts = deque(), []

    release = reset
