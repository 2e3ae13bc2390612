"""AdamW with clipping, on gradients that are summed over the ranks, and its state for checkpoints."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastrl.learner.options import Options
from fastrl.parallel import Ranks, sharding

MOST_SKIPS = 10  # in a row


class RejectedUpdate(FloatingPointError):
    """Too many gradients in a row were not finite. None of them reached the weights."""


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        head: Collection[Parameter],
        ranks: Ranks,
        options: Options,
    ) -> None:
        self.parameters, self._ranks, self._max_grad_norm = parameters, ranks, options.max_grad_norm
        self.updates = self.skipped = self.skipped_in_a_row = 0
        of_head = set(head)
        groups: list[dict[str, Any]] = [{"params": [p for p in parameters.values() if p not in of_head]}]
        if head:
            rate = options.learning_rate if options.head_learning_rate is None else options.head_learning_rate
            groups.append({"params": list(head), "lr": rate})
        self.adam = torch.optim.AdamW(
            groups, options.learning_rate, (0.9, 0.95), weight_decay=options.weight_decay, fused=True
        )

    def after_outside_step(self, callback: Callable[[], None]) -> None:
        """Has `callback` follow each `adam.step()` but those of `apply`, which alone sets `grad_scale`."""
        self.adam.register_step_post_hook(
            lambda adam, *_: None if hasattr(adam, "grad_scale") else callback()
        )

    def reduce(self) -> Tensor | None:
        """Sums the gradients over the ranks and returns their norm, or None if no rank has any."""
        parameters = list(self.parameters.values())
        for parameter in parameters:
            if not parameter.requires_grad:  # it has been frozen since
                parameter.grad = None
        # A parameter may be used on some ranks only, as an expert of a mixture is.
        used = zip(*self._ranks.gather([p.grad is not None for p in parameters]), strict=True)
        grads: list[Any] = []
        for parameter, by_rank in zip(parameters, used, strict=True):
            if any(by_rank):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                grads.append(parameter.grad)
        if not grads:
            return None
        if self._ranks.size == 1:
            return torch.nn.utils.get_total_norm(grads)
        whole = [grad for grad in grads if not sharding.is_sharded(grad)]
        shards = [grad.to_local() for grad in grads if sharding.is_sharded(grad)]  # FSDP has summed these
        self._ranks.all_reduce(whole)
        # All ranks use the same figure, so their weights cannot drift apart.
        norms = self._ranks.gather([torch.nn.utils.get_total_norm(part).item() for part in (whole, shards)])
        return torch.tensor(
            math.hypot(norms[0][0], *(shard for _, shard in norms)), device=self._ranks.device
        )

    def allocate(self, names: Iterable[str] | None = None) -> None:
        """Makes the moments of these parameters, or of those with a gradient. It can be tried again."""
        for name in self.parameters if names is None else names:
            p = self.parameters[name]
            if not self.adam.state.get(p) and (names is not None or p.grad is not None):
                moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
                self.adam.state[p] = {"step": torch.zeros((), device=p.device), **moments}

    def apply(self, norm: Tensor, learning_rate: float | None) -> bool:
        """Takes one step, and tells whether it did: a gradient that is not finite is skipped."""
        if not norm.isfinite():
            self._skip(norm.item())
            return False
        groups = self.adam.param_groups
        rates = [group["lr"] for group in groups]
        # The fused step divides by this as it goes, which clips without another pass over the gradients.
        self.adam.grad_scale = (norm / self._max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        try:
            if learning_rate is not None:
                groups[0]["lr"] = learning_rate
                for group in groups[1:]:
                    group["lr"] *= learning_rate / rates[0] if rates[0] else 1
            self.updates, self.skipped_in_a_row = self.updates + 1, 0
            self.adam.step()
        finally:
            del self.adam.grad_scale  # type: ignore[attr-defined]
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        return True

    def state_dict(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            state = {"weight": parameter, **self.adam.state.get(parameter, {})}
            tensors |= {f"{kind}/{name}": tensor.detach() for kind, tensor in state.items()}
        return tensors

    def room_for(self, stored: Collection[str]) -> dict[str, Tensor]:
        """Returns `state_dict()`, with moments for just those parameters whose moments are stored."""
        updated = [name for name in self.parameters if f"step/{name}" in stored]
        needed = [f"weight/{name}" for name in self.parameters]
        needed += [f"{kind}/{name}" for name in updated for kind in ("exp_avg", "exp_avg_sq")]
        if missing := [key for key in needed if key not in stored]:
            raise ValueError(f"it lacks {len(missing)} of the learner's tensors, such as {missing[0]}")
        self.adam.state.clear()
        self.allocate(updated)
        return self.state_dict()

    def _skip(self, norm: float) -> None:
        self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MOST_SKIPS:
            raise RejectedUpdate(
                f"{self.skipped_in_a_row} gradients in a row were not finite, and so not applied: "
                "check the size of the rewards and the learning rate"
            )
        message = f"the gradient's norm is {norm}, so this update is skipped ({self.skipped} so far)"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=4)
