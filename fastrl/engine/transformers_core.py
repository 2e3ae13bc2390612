"""The fallback for other architectures: transformers computes the logits, and our kernel samples them."""

import bisect
import functools
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.engine import draws
from fastrl.engine.requests import Draw, Sample
from fastrl.models.loading import Model
from fastrl.ops.rounding import narrow

_PASS_TOKENS = {"cpu": 32, "cuda": 2048}  # a pass over the weights costs about as much as this many tokens


@dataclass
class Cohort:
    """Samples that began together, padded on the left to one length."""

    samples: list[Sample]
    cache: Any = None
    mask: Any = None  # over the cache's tokens


class TransformersCore:
    capacity = math.inf
    waiting: OrderedDict[Sample, None]
    cohorts: list[Cohort]

    def __init__(self, model: Model, max_batch: int) -> None:
        self.model, self.max_batch = model, max_batch
        self.clear()
        accepted = inspect.signature(model.forward).parameters
        # A forward swallows a keyword that it does not know, and would then forget the context.
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), None)
        # Some models need a cached step's position. RoBERTa's kind counts from an offset of its own.
        counts_itself = any(hasattr(part, "create_position_ids_from_input_ids") for part in model.modules())
        self.takes_positions = "position_ids" in accepted and not counts_itself
        self.masks_cache = True  # a recurrent model takes a mask over the new tokens alone
        self.options: dict[str, Any] = {"use_cache": self.cache_name is not None}
        if "logits_to_keep" in accepted:
            self.options["logits_to_keep"] = 1
        # LongRoPE changes every row's frequencies once the longest passes this length.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self.switch = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )

    def add(self, sample: Sample) -> None:
        self.waiting |= dict.fromkeys([sample, *sample.forks])
        sample.forks = []

    def remove(self, samples: Iterable[Sample]) -> None:
        leaving = set(samples)
        for sample in leaving:
            self.waiting.pop(sample, None)
        for cohort in self.cohorts:
            kept = [row for row, sample in enumerate(cohort.samples) if sample not in leaving]
            if 0 < len(kept) < len(cohort.samples):
                self._select(cohort, kept)
            cohort.samples = [cohort.samples[row] for row in kept]
        self.cohorts = [cohort for cohort in self.cohorts if cohort.samples]

    def step(self) -> list[Draw]:
        room = self.max_batch - sum(len(cohort.samples) for cohort in self.cohorts)
        # Waiting for room keeps cohorts large, where one newcomer for each leaver would make them tiny.
        if self.waiting and 2 * room >= self.max_batch:
            self._admit([self.waiting.popitem(last=False)[0] for _ in range(min(room, len(self.waiting)))])
        samples = [sample for cohort in self.cohorts for sample in cohort.samples]
        logits = torch.cat([self._logits(cohort) for cohort in self.cohorts])
        counters = np.array([sample.length for sample in samples], np.int64)
        tokens, logp = draws.draw(logits, samples, counters)
        tops = draws.by_draw(draws.refine(logits, samples, counters, tokens, logp), len(samples))
        return list(zip(samples, tokens.tolist(), logp.tolist(), tops, strict=True))

    def _admit(self, newcomers: list[Sample]) -> None:
        """Shorter prompts join the longer ones, unless padding would cost more than passes of their own."""
        prompts = sorted(length for _, length in {(sample.request, sample.length) for sample in newcomers})
        steps = max(sample.limit - sample.length for sample in newcomers)
        passes = steps * _PASS_TOKENS.get(self.model.device.type, _PASS_TOKENS["cuda"])
        longest = 0
        for sample in sorted(newcomers, key=lambda sample: -sample.length):
            padding = (longest - sample.length) * bisect.bisect(prompts, sample.length)
            reaches = self.switch is not None and longest + steps > self.switch
            if not longest or (padding and (padding > passes or reaches or not self.pads)):
                self.cohorts.append(Cohort([]))
                longest = sample.length
            self.cohorts[-1].samples.append(sample)

    @functools.cached_property
    def pads(self) -> bool:
        """Whether padding leaves a row's logits as they are. Not every architecture honours a mask."""
        if self._padding_is_harmless():
            return True
        self.masks_cache = False
        return self._padding_is_harmless()

    def _padding_is_harmless(self) -> bool:
        def last_logits(*rows: list[int]) -> Tensor:
            cohort = Cohort([])
            self._forward(cohort, [row[:-1] for row in rows])
            return self._forward(cohort, [row[-1:] if cohort.cache is not None else row for row in rows])[0]

        short = [3, 1, 2]
        try:
            alone, padded = last_logits(short).float(), last_logits(short, [2, 3, 1] * 4).float()
        except Exception:  # whatever a model raises at a mask, it can still run without one
            return False
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 0.03
        return bool((alone - padded).norm() <= tolerance * (alone - alone.mean()).norm())

    def _logits(self, cohort: Cohort) -> Tensor:
        if cohort.cache is not None and cohort.samples[0].length - 1 != self.switch:
            return self._forward(cohort, [[sample.tokens[sample.length - 1]] for sample in cohort.samples])
        # The samples of a prompt compute it once.
        distinct: dict[tuple[int, ...], int] = {}
        rows = [distinct.setdefault(tuple(s.tokens[: s.length]), len(distinct)) for s in cohort.samples]
        cohort.cache = None
        logits = self._forward(cohort, [list(row) for row in distinct])
        self._select(cohort, rows)
        return logits[rows]

    def _forward(self, cohort: Cohort, rows: list[list[int]]) -> Tensor:
        """The last logits of these rows, which follow the cohort's cache if it has one."""
        width, device = max(map(len, rows)), self.model.device
        ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        context: dict[str, Any] = {}
        if cohort.cache is not None:
            context[str(self.cache_name)], mask = cohort.cache, torch.cat([cohort.mask, mask], 1)
        padded = not mask[:, 0].all()
        # Without a mask, some models take a padding id for padding.
        if (padded and self.masks_cache) or cohort.cache is None:
            context["attention_mask"] = mask
        if self.takes_positions and (padded or cohort.cache is not None):
            context["position_ids"] = (mask.cumsum(1)[:, -width:] - 1).clamp(min=0)
        with torch.autocast(device.type, enabled=False):
            output = self.model(input_ids=ids, return_dict=True, **context, **self.options)
        cache = output.get(self.cache_name)
        cohort.cache = cache if hasattr(cache, "reorder_cache") else None  # or compute it all again each step
        cohort.mask = mask
        return output.logits[:, -1]

    def _select(self, cohort: Cohort, rows: list[int]) -> None:
        if cohort.cache is not None and rows != list(range(len(cohort.mask))):
            cohort.cache.reorder_cache(torch.tensor(rows, device=self.model.device))
            cohort.mask = cohort.mask[rows]

    def routing(self, sample: Sample) -> None:
        """transformers does not say which experts it used."""

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.model.state_dict()
        for name, tensor in tensors.items():
            narrow(tensor, name, out=own[name])

    def suspend(self) -> list[Tensor]:
        self.reset()
        return []

    def reset(self) -> None:
        running = (sample for cohort in self.cohorts for sample in cohort.samples)
        self.waiting, self.cohorts = OrderedDict.fromkeys(itertools.chain(running, self.waiting)), []

    def clear(self) -> None:
        self.waiting, self.cohorts = OrderedDict(), []

    release = forget = reset
