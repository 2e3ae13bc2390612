"""The learner's engine: it follows the weights, and stands aside while they are trained."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.engine import Engine
from fastrl.learner.malloc import return_freed_memory
from fastrl.learner.plan import Plan
from fastrl.learner.policy import Policy
from fastrl.models import lora
from fastrl.models.families import why_not_native
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model, Tokenizer
from fastrl.parallel import sharding

_CACHE_LINE = 16  # floats


class Sampler:
    """An engine of the policy's dtype reads its working weights in place, and an adapter stays unmerged.

    With `keep_cache`, the engine's cache stays allocated during training, so its graphs stay valid.
    """

    def __init__(self, policy: Policy, tokenizer: Tokenizer, plan: Plan, **options: Any) -> None:
        if policy.is_classifier:
            raise ValueError(f"{type(policy.model).__name__} cannot generate, so it has no engine")
        self._policy, self.keep_cache, self._from_reference = policy, plan.keep_cache, False
        self._parameters = list(policy.trained().values())
        self._borrowed: list[Tensor] = []  # gradients that lie in the memory of the engine's weights
        working = policy.working
        in_place = _runs_as_it_is(policy, options["dtype"])
        self._shares = in_place or (bool(working) and policy.dtype == options["dtype"])
        if working and self._shares and plan.kept_bytes:
            policy.kept = KeptActivations(working.spec, policy.dtype, plan.kept_bytes)
        options |= {"working": working if self._shares else None, "kept": policy.kept}
        model = self._unsharded() if in_place else self._plain_model()
        self.engine = Engine(model, tokenizer, device=policy.device, in_place=in_place, **options)
        if lora.adapted(policy.model) and not self._shares:
            self.follow()

    def release(self) -> None:
        """Frees the cache for a pass with no gradient."""
        if not self.keep_cache:
            self.engine.release()

    def stand_aside(self) -> None:
        """Frees the cache for a backward pass, and puts the gradients where the engine's idle weights are."""
        policy = self._policy
        in_full = not (self._shares or policy.sharded or lora.adapted(policy.model))
        if in_full and not self.keep_cache and all(p.grad is None for p in self._parameters):
            self._give_back()
            self.release()
            self._borrowed = _place_gradients(self._parameters, self._suspend())
        else:
            self.release()

    def make_room(self) -> None:
        """Gives back what the backward pass has freed, for the cache. The gradients stay backed."""
        if self._shares and self._policy.kept is None:
            return_freed_memory()

    def follow(self) -> None:
        """Gives the engine the present weights: when it next computes, unless that must not wait."""
        if self._shares:
            version = self.engine.version
            self.engine.forget()
            self.engine.version = version  # the learner counts
        elif self._policy.sharded:  # the ranks might not all sample
            self._load()
        else:
            self._suspend()

    def drop_kept(self) -> None:
        if self._policy.kept is not None:
            self.follow()

    @contextlib.contextmanager
    def keeping_nothing(self) -> Iterator[None]:
        if (kept := self._policy.kept) is None:
            yield
            return
        before, kept.open = kept.open, False
        try:
            yield
        finally:
            kept.open = before
            self.engine.release()  # or a later prompt might begin with tokens that are cached but not kept

    @contextlib.contextmanager
    def following_reference(self) -> Iterator[None]:
        if self._shares:  # training needs the working weights as they are
            self.engine.unshare(self._plain_model())
            self._shares, self._policy.kept = False, None
        before, self._from_reference = self._from_reference, True
        try:
            self.follow()
            yield
        finally:
            self._from_reference = before
            if not self._policy.ranks.broken:
                self.follow()

    def _unsharded(self) -> Model:
        """Returns a copy of the model, which shares the weights that it can."""
        policy = self._policy
        with policy.lockstep():
            weights = sharding.Gathered(policy.model)
            return policy.copy(lambda name: weights[name].cpu() if policy.sharded else weights[name])

    def _plain_model(self) -> Model:
        lora.remove_adapter(model := self._unsharded())
        return model

    def _suspend(self) -> list[Tensor]:
        return self.engine.suspend(self._load)

    def _load(self) -> None:
        self._give_back()
        return_freed_memory()
        policy, version = self._policy, self.engine.version
        model = policy.reference if self._from_reference else policy.model
        try:
            with (
                policy.lockstep(),
                policy.as_reference() if self._from_reference else contextlib.nullcontext(),
            ):
                update_by_layer(self.engine, lora.Merged(model, sharding.Gathered(model)))
        except BaseException:  # Ctrl-C must not leave the engine with some of the weights
            if not policy.sharded:
                self._suspend()
            raise
        finally:
            self.engine.version = version

    def _give_back(self) -> None:
        """Moves each borrowed gradient that is still in use, by a parameter or by anyone else."""
        pending = {id(p.grad) for p in self._parameters}
        others = [weakref.ref(grad) for grad in self._borrowed if id(grad) not in pending]
        self._borrowed = [grad for grad in self._borrowed if id(grad) in pending]
        for grad in [*self._borrowed, *(ref() for ref in others)]:
            if grad is not None:
                grad.data = grad.clone()
        self._borrowed = []


def _runs_as_it_is(policy: Policy, dtype: torch.dtype) -> bool:
    """Whether transformers can generate from the policy's own parameters, with any adapter beside them."""
    if policy.sharded or not why_not_native(policy.model):
        return False
    own = (p for name, p in policy.model.named_parameters() if not name.endswith(lora.PARTS))
    return all(p.dtype == dtype for p in own)


def update_by_layer(engine: Engine, weights: Mapping[str, Tensor]) -> None:
    """Merged or gathered weights are new tensors, of which no more than a layer's then exist at once."""
    for _, names in itertools.groupby(weights, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        engine.update_weights({name: weights[name] for name in names})


def _place_gradients(parameters: Sequence[Tensor], spare: Sequence[Tensor]) -> list[Tensor]:
    """Gives each parameter that fits a zero gradient inside the flat float32 tensors `spare`."""
    free, placed = list(spare), []
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        size = parameter.numel()
        fitting = [
            i for i, block in enumerate(free) if len(block) >= size and block.device == parameter.device
        ]
        if fitting and parameter.is_contiguous():
            i = min(fitting, key=lambda i: len(free[i]))
            parameter.grad = grad = free[i][:size].view_as(parameter).zero_().detach()
            placed.append(grad)
            free[i] = free[i][size + -size % _CACHE_LINE :]
    return placed
