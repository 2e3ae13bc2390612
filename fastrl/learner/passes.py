"""Runs a function on each micro-batch of a call, keeping sharded ranks in step."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl.learner.batch import Batch, MicroBatch, idle
from fastrl.learner.outputs import Outputs
from fastrl.learner.policy import Pass, Policy
from fastrl.models.pass_memory import PassMemory
from fastrl.models.trunk import Trunk

Loss = Callable[..., Tensor | tuple[Tensor, Mapping[str, Any]]]
# It returns what to run the backward pass from, if anything.
Visit = Callable[[MicroBatch, Outputs], Tensor | None]

ROUTING_COUNTS = ("routed_otherwise", "routed")  # which add up over ranks, unlike their ratio


class Passes:
    def __init__(self, policy: Policy, budget: int) -> None:
        self._policy, self.budget = policy, budget
        self.stretch = True  # whether a group past the budget may stay whole
        self.latest: MicroBatch | None = None  # the one at work, or that failed
        self._mismatch: Tensor | None = None  # of that one: see `Routing.mismatch`
        self._trunks: dict[bool, Trunk] = {}  # of the prompt being shared, by whether it is the reference's

    def sums(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """Returns this rank's sums of the loss and its metrics, and adds the gradient unless that is off."""
        parts: dict[str, list[Any]] = defaultdict(list, loss=[])
        tokens, differentiable = 0, False

        def visit(part: MicroBatch, out: Outputs) -> Tensor:
            nonlocal tokens, differentiable
            metrics = _checked(loss(out, **batch.columns(part)))
            for name, value in metrics.items():
                parts[name].append(value.detach() if isinstance(value, Tensor) else value)
            if self._mismatch is not None:
                for name, count in zip(ROUTING_COUNTS, self._mismatch, strict=True):
                    parts[name].append(count)
            tokens += len(part.packed.tokens)
            total: Tensor = metrics["loss"]
            differentiable |= total.requires_grad
            return total

        self.run(batch, visit)
        sums = {name: float(sum(map(float, values))) for name, values in parts.items()}  # the only wait
        if torch.is_grad_enabled() and sums["loss"] and not differentiable:
            message = "the loss has no gradient, so nothing is learnt: compute it from out, with no detach()"
            warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=1)
        return sums | {"trained_tokens": tokens} if torch.is_grad_enabled() else sums

    def run(self, batch: Batch, visit: Visit, reference: bool = False) -> None:
        policy = self._policy
        memory = policy.memory()
        memory = memory if self.stretch else PassMemory(memory.padded)
        parts = batch.micro_batches(1 if policy.is_encoder else self.budget, policy.device, memory)
        rounds = max(policy.ranks.gather(len(parts))) if policy.sharded else len(parts)
        entropy = False
        try:
            for index in range(rounds):
                self.latest = parts[index] if index < len(parts) else None
                entropy = self._one(batch, self.latest, visit, reference, entropy)
            self.latest = None
        finally:
            self._trunks = {}
            policy.release()

    def _one(
        self, batch: Batch, own: MicroBatch | None, visit: Visit, reference: bool, entropy: bool
    ) -> bool:
        """Tells whether the entropy was read, as it then will be in the next micro-batch too."""
        policy = self._policy
        part = own or idle(policy.device)
        records = self._lacks_trunk(part, reference)
        if any(policy.ranks.gather(records)) if policy.sharded else records:
            self._record(part, reference)
        forward = policy.run(part, reference, self._trunks.get(reference))
        self._mismatch = forward.routing_mismatch

        def ask() -> None:
            if policy.sharded:
                policy.ranks.gather(True)

        def of_reference() -> Pass:
            policy.require_reference()
            if self._lacks_trunk(part, True):
                ask()
                self._record(part, True)
            ask()
            return policy.run(part, True, self._trunks.get(True))

        total = visit(part, Outputs(batch, part, forward, of_reference, entropy)) if own else None
        # A sharded pass takes every rank, also those whose loss has not asked for it.
        while policy.sharded and any(policy.ranks.gather(False)):
            with torch.no_grad():
                policy.run(idle(policy.device), reference=True)
        if torch.is_grad_enabled():
            roots = [total] if total is not None and total.requires_grad else []
            owed = part.packed.trunk and not part.packed.left_out and forward.hidden.requires_grad
            roots += [forward.hidden[:0].sum()] if policy.sharded or owed else []
            with policy.lockstep():
                torch.autograd.backward(roots)
        if not part.packed.left_out:
            self._trunks = {}
        return forward.gave_entropy

    def _lacks_trunk(self, part: MicroBatch, reference: bool) -> bool:
        return bool(part.packed.left_out) and reference not in self._trunks

    @torch.no_grad()
    def _record(self, part: MicroBatch, reference: bool) -> None:
        """Runs the prompt that `part` leaves out. A sharded rank that has no need of it keeps in step."""
        if part.packed.trunk and self._lacks_trunk(part, reference):
            self._trunks[reference] = Trunk()
            self._policy.run(part._replace(packed=part.packed.trunk), reference, self._trunks[reference])
        else:
            self._policy.run(idle(self._policy.device), reference)


def _checked(result: Any) -> dict[str, Any]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or not isinstance(metrics, Mapping):
        raise TypeError(f"a loss must return a tensor, or a tensor and a dict of metrics, not {result!r:.80}")
    named = {"loss": loss} | {name: value for name, value in metrics.items() if value is not None}
    if taken := {"loss", "trained_tokens", "routing_mismatch", *ROUTING_COUNTS} & {*metrics}:
        raise ValueError(f"a metric cannot be named {taken.pop()!r}, which the learner reports itself")
    for name, value in named.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            what = "the loss" if name == "loss" else f"the metric {name}"
            raise ValueError(f"{what} must be a scalar, but has shape {list(value.shape)}: sum it")
    return named
