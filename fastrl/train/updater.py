"""What every kind of training shares: packing, log-probs, the reference model and the optimiser's step."""

import contextlib
import copy
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrl.models import lora
from fastrl.models.loading import Model
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.models.recompute import checkpoint_layers
from fastrl.models.scratch import scratch_shape
from fastrl.train.memory import place_gradients
from fastrl.types import PackedBatch, Trajectory

if TYPE_CHECKING:  # bench/gpu.py trains where there is no pydantic
    from fastrl.train.settings.base import RunSettings

Metrics = dict[str, float | None]
Spare = Callable[[], Sequence[Tensor]]  # lends memory for the gradients; called only if weights will change
MOST_SKIPS = 10  # in a row


class RejectedUpdate(FloatingPointError):
    """Too many gradients in a row were not finite. None of them reached the weights."""


class Updater:
    """A model, perhaps a head on it, and their optimiser. A subclass adds a loss."""

    temperature = 1.0
    applied = skipped = skipped_in_a_row = 0  # updates, since this was made

    def __init__(
        self,
        model: Model,
        config: "RunSettings",
        autocast: bool = False,
        *,
        keep_reference: bool = False,
        head: torch.nn.Module | None = None,
        head_learning_rate: float | None = None,
    ) -> None:
        self.model, self.config, self.autocast = model, config, autocast
        self.device: torch.device = model.device
        self.head = None if head is None else head.to(self.device)
        # A new model is warmed up in full: it has nothing yet to adapt.
        if getattr(config, "lora_rank", 0) and not scratch_shape(config.model) and not lora.adapted(model):
            lora.add_adapter(model, config.lora_rank, config.lora_alpha, config.lora_targets, config.seed)
        # A checkpoint holds neither frozen weights nor the reference, so they must load as they did before.
        self.origin = _fingerprint(model) if keep_reference or lora.adapted(model) else None
        self.reference = None
        if keep_reference:  # with an adapter, it is the same model with that off
            self.reference = model if lora.adapted(model) else copy.deepcopy(model).requires_grad_(False)
        if getattr(config, "activation_checkpointing", False):
            checkpoint_layers(model)
        groups: list[dict[str, Any]] = [{"params": [p for p in model.parameters() if p.requires_grad]}]
        if head is not None:
            rate = config.learning_rate if head_learning_rate is None else head_learning_rate
            groups.append({"params": list(head.parameters()), "lr": rate})
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = torch.optim.AdamW(
            groups, config.learning_rate, (0.9, 0.95), weight_decay=config.weight_decay, fused=True
        )

    def named_parameters(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds."""
        head = () if self.head is None else self.head.named_parameters("fastrl_head")
        return {name: p for name, p in [*self.model.named_parameters(), *head] if p.requires_grad}

    def pack(self, trajectories: Sequence[Trajectory]) -> list[PackedBatch]:
        budget = self.config.micro_batch_tokens or (1024 if self.device.type == "cpu" else 8192)
        return list(pack(trajectories, budget, self.device))

    def forward(self, batch: PackedBatch, reference: bool = False, values: bool = False) -> list[Tensor]:
        """[logp], or [logp, values], by episode and action."""
        model, head = self.reference if reference else self.model, self.head if values else None
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast),
            lora.switched_off(self.model) if reference else contextlib.nullcontext(),
        ):
            return packed_logprobs(model, batch, self.temperature, into_grad=True, value_head=head)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def measure(
        self, trajectories: Sequence[Trajectory], width: int, reference: bool = False, values: bool = False
    ) -> list[Tensor]:
        """`forward` on a whole batch with no gradient, as [episodes, width] on the CPU."""
        results = torch.zeros(1 + values, len(trajectories), width)
        for batch in self.pack(trajectories):
            outputs = torch.stack(self.forward(batch, reference, values))
            results[:, batch.members, : batch.layout.shape[1]] = outputs.cpu()
        return list(results)

    def descend(self, backward: Callable[[], Mapping[str, float]], spare: Spare = list) -> Metrics:
        """One step of the optimiser, on the gradients that `backward` adds up."""
        try:
            place_gradients(self.parameters, spare())
            return {**backward(), "grad_norm": self._step()}
        finally:
            self.optimizer.zero_grad()

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])

    def _step(self) -> float:
        norm = self._gradient_norm()
        if not norm.isfinite():
            self._skip(norm.item())
            return norm.item()
        self.applied, self.skipped_in_a_row = self.applied + 1, 0
        # The fused step divides by this as it goes, which clips without another pass over the gradients.
        self.optimizer.grad_scale = (norm / self.config.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.optimizer.step()
        return norm.item()

    def _skip(self, norm: float) -> None:
        self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MOST_SKIPS:
            raise RejectedUpdate(
                f"{self.skipped_in_a_row} gradients in a row were not finite, and so not applied: "
                "check the size of the rewards and the learning rate"
            )
        message = f"the gradient's norm is {norm}, so this update is skipped ({self.skipped} so far)"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=4)


def _fingerprint(model: Model) -> int:
    """Of some values spread over each weight."""
    weights = (p.detach().flatten() for name, p in model.named_parameters() if not name.endswith(lora.PARTS))
    return zlib.crc32(b"".join(x[:: len(x) // 61 + 1].float().cpu().numpy().tobytes() for x in weights))
