"""The model under training: its precision, its heads, its reference, its shards, and a pass through it."""

import contextlib
import copy
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastrl.learner.batch import MicroBatch
from fastrl.learner.changes import Changes
from fastrl.learner.options import Options
from fastrl.models import classifier, lora
from fastrl.models.families import describe, why_not_native
from fastrl.models.hidden import packed_hidden, take
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model, narrow_parameters
from fastrl.models.logprobs import PackedPass
from fastrl.models.pass_memory import PassMemory
from fastrl.models.trunk import Trunk
from fastrl.models.value_head import ValueHead
from fastrl.models.working import WorkingWeights
from fastrl.ops.rounding import narrow
from fastrl.parallel import Ranks, sharding


class Policy:
    """Puts `model` on the rank's device, in place. What is trained is float32, and the rest is `dtype`.

    The option `reference` says whether the starting weights are kept on the device, never needed, or (None)
    fetched on first use: from `reload` if that is given, or else from a copy in the host's memory.
    """

    def __init__(
        self, model: Model, ranks: Ranks, options: Options, reload: Callable[[], Model] | None
    ) -> None:
        self.model, self.ranks, self.device = model.eval(), ranks, ranks.device
        self.dtype, self.temperature = options.products(ranks.device), options.temperature
        self.sharded, reference = options.fsdp, options.reference
        self.replays = options.replay_routing and options.trainable  # a teacher routes for itself
        self.is_classifier = classifier.is_classifier(model)
        self.has_reference = reference is not False and not self.is_classifier
        self.value_head = None
        self.is_encoder = self.is_classifier and not classifier.is_decoder(model)
        if options.value_head:
            if self.is_classifier:
                raise ValueError("a classifier has a head already, so it takes no value_head")
            self.value_head = ValueHead(model.get_output_embeddings().weight.shape[1]).to(self.device)
        head = classifier.last_layer(model)[1] if self.is_classifier else self.value_head
        self.head_parameters = [] if head is None else [p for p in head.parameters() if p.requires_grad]

        if len(set(ranks.gather(_fingerprint(model, adapters=True)))) > 1:  # as after a random initialisation
            ranks.broadcast([parameter.data for parameter in model.parameters()])
        self.fingerprint = _fingerprint(model)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        adapter_only = all(name.endswith(lora.PARTS) for name in trained)
        self.working = self._place(model, frozen_base=adapter_only or bool(options.lora_rank))
        self._skeleton = _with_parameters(
            model, lambda _, p: Parameter(p.detach().to("meta"), p.requires_grad)
        )

        adapters = lora.matrices(model).values()
        # A new adapter adds nothing, so the model without it is the reference, at no cost.
        self._own_reference = adapter_only and not any(
            matrix.b.any() for matrix in adapters if matrix.b.requires_grad
        )
        self._reload, self._adapter_only = reload, adapter_only
        self._start: dict[str, Tensor] = {}
        if reference and self.has_reference and not self._own_reference:
            self._start = {name: p.detach().clone() for name, p in trained.items()}
        elif self.has_reference and not self._own_reference and reload is None:
            self._start = {name: _compact_copy(p.detach()) for name, p in trained.items()}

        self._shards = {model: sharding.Shards(model, ranks, self.head_parameters)} if self.sharded else {}
        self.changes = Changes(() if self.sharded else model.parameters())
        self.kept: KeptActivations | None = None  # which an engine on a CPU fills
        if reference:
            self.reference  # noqa: B018

    def refresh(self) -> None:
        """Must follow each change of the weights."""
        if self.working:
            self.working.refresh()
        self.changes.accept()

    def require_reference(self) -> None:
        if not self.has_reference:
            raise ValueError(
                "this learner keeps no reference: make it of a causal model, with reference=True"
            )

    def trained(self) -> dict[str, Parameter]:
        """Returns the parameters that are trained, under the names that checkpoints give them."""
        head = () if self.value_head is None else self.value_head.named_parameters("fastrl_head")
        return {name: p for name, p in [*self.model.named_parameters(), *head] if p.requires_grad}

    @cached_property
    def reference(self) -> Model:
        """The model that has the starting weights, once `as_reference` has switched a new adapter off."""
        self.require_reference()
        if self._own_reference:
            return self.model
        if not self._start and self._reload:
            loaded = self._reload()
            if _fingerprint(loaded) != self.fingerprint:
                raise ValueError(
                    f"the reference is read from {loaded.name_or_path}, whose weights have changed since: "
                    "make the learner with reference=True"
                )
            self._start = dict(loaded.named_parameters())
        with self.lockstep():
            present = sharding.Gathered(self.model)
            model = self.copy(lambda name: self._start[name] if name in self._start else present[name])
        self._place(model.requires_grad_(False), frozen_base=self._adapter_only)
        if self.sharded:
            self._shards[model] = sharding.Shards(model, self.ranks)
        self._start = {}
        return model

    def as_reference(self) -> contextlib.AbstractContextManager[None]:
        return lora.switched_off(self.model) if self._own_reference else contextlib.nullcontext()

    def copy(self, weight: Callable[[str], Tensor]) -> Model:
        """Returns the model as it was before it was sharded, with the tensors that `weight` names."""
        return _with_parameters(self._skeleton, lambda name, p: Parameter(weight(name), p.requires_grad))

    def run(self, part: MicroBatch, reference: bool = False, trunk: Trunk | None = None) -> "Pass":
        """Runs the layers on a micro-batch. Under FSDP, every rank must do so at once."""
        model = self.reference if reference else self.model
        with self.autocast(), self.as_reference() if reference else contextlib.nullcontext():
            layers = partial(self._layers, model, part, reference, trunk)
            if not self.sharded:
                return Pass(self, model, part, layers())
            result = Pass(self, model, part, self._shards[model].run(layers))
        if torch.is_grad_enabled():  # all ranks must reduce the same gradients, whatever their losses read
            for p in model.parameters():
                if p.requires_grad and p.grad is None and not sharding.is_sharded(p):
                    p.grad = torch.zeros_like(p)
        return result

    def memory(self) -> PassMemory:
        if self.is_classifier:
            return replace(PassMemory.of(self._decoder or self.model, self.dtype), shared=0)
        return PassMemory.of(self.model, self.dtype)

    def release(self) -> None:
        """Drops the whole weights that passes under FSDP have left."""
        for shards in self._shards.values():
            shards.release()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds code that gathers weights or reduces gradients, if they are sharded."""
        return self.ranks.in_lockstep() if self.sharded else contextlib.nullcontext()

    def _layers(self, model: Model, part: MicroBatch, reference: bool, trunk: Trunk | None) -> Any:
        if not self.is_classifier:
            recall = self.kept.recall(part.packed) if self.kept and not reference else None
            replay = self.replays and not reference
            return PackedPass(model, part.packed, into_grad=True, replay=replay, recall=recall, trunk=trunk)
        return _ClassifierPass(model, self._decoder, part)

    @cached_property
    def _decoder(self) -> Model | None:
        return classifier.packable(self.model) if classifier.is_decoder(self.model) else None

    def _place(self, model: Model, frozen_base: bool) -> WorkingWeights | None:
        """Casts and moves the weights. FSDP moves those that it shards by itself, a layer at a time."""
        halved, native, head = self.dtype != torch.float32, not why_not_native(model), {*self.head_parameters}
        # Any other model can mix dtypes only under autocast's rules, so it is narrowed whole or not at all.
        if narrowed := halved and frozen_base and not native:
            narrow_parameters(model.base_model if self.is_classifier else model, self.dtype)
        on_cpu = native and self.device.type == "cpu" and not self.sharded
        taps = describe(model).convolutions if native else set()  # no product reads them, so they stay wide
        for name, p in model.named_parameters():
            if type(p) is Parameter and p.is_floating_point():
                frozen = not p.requires_grad and not name.endswith(lora.PARTS)
                if frozen and on_cpu and p.itemsize == 2 and self.dtype in (torch.float32, p.dtype):
                    continue  # it is widened as it is read, where that is needed
                dtype = (
                    self.dtype if frozen and native and p.dim() > 1 and name not in taps else torch.float32
                )
                moved = p.data.to(p.device if self.sharded and p not in head else self.device)
                p.data = moved if frozen and narrowed else narrow(moved, name, dtype)
        if self.sharded:
            return None
        model.to(self.device)
        return WorkingWeights(model, self.dtype) if native and (halved or on_cpu) else None


class Pass:
    """One pass through the layers, from which each head can be read."""

    def __init__(self, policy: Policy, model: Model, part: MicroBatch, layers: Any) -> None:
        self._policy, self._model, self._part, self._layers = policy, model, part, layers
        self.hidden: Tensor = layers.hidden
        self.routing_mismatch: Tensor | None = None if policy.is_classifier else layers.routing_mismatch
        self.gave_entropy = False

    def logprobs(self, with_entropy: bool) -> list[Tensor]:
        if self._policy.is_classifier:
            raise ValueError(f"{type(self._model).__name__} has no log-probs: read out.scores")
        self.gave_entropy |= with_entropy
        with self._policy.autocast():
            results: list[Tensor] = self._layers.logprobs(self._policy.temperature, with_entropy)
        return results

    def values(self) -> Tensor:
        if self._policy.value_head is None:
            raise ValueError("out.values needs a learner that was made with value_head=True")
        values: Tensor = self._policy.value_head(self.hidden)
        return values

    def scores(self) -> Tensor:
        if not self._policy.is_classifier:
            raise ValueError("out.scores needs a model for sequence classification, with one output")
        scores: Tensor = self._layers.scores
        return scores


class _ClassifierPass:
    """A decoder runs on the packed tokens. An encoder sees both ways, so each episode needs its own row."""

    def __init__(self, model: Model, decoder: Model | None, part: MicroBatch) -> None:
        device = part.packed.tokens.device
        if decoder is not None:
            self.hidden = packed_hidden(decoder, part.packed, into_grad=True)
            with torch.autocast(device.type, enabled=False):
                last = take(self.hidden, part.packed.layout[:, 0]).float()
                self.scores = classifier.last_layer(model)[1](last)[:, 0].clone()  # FSDP cannot hook a view
            return
        rows = [episode.token_ids[: episode.turns[0].start] for episode in part.episodes]
        width, pad = max(map(len, rows)), model.config.get_text_config().pad_token_id
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        self.hidden = model(input_ids=ids, attention_mask=mask).logits.float()
        self.scores = self.hidden[:, 0].clone()


def _with_parameters(model: Model, make: Callable[[str, Parameter], Parameter]) -> Model:
    """Copies a model's modules but not its weights. The two share their configs."""
    shared = [model.config, getattr(model, "generation_config", None)]
    memo = {id(p): make(name, p) for name, p in model.named_parameters()}
    return copy.deepcopy(model, memo | {id(config): config for config in shared if config is not None})


def _compact_copy(weight: Tensor) -> Tensor:
    """Most models are published in bfloat16, so half of the memory holds them exactly."""
    half = weight.to(torch.bfloat16, copy=True)
    return half.cpu() if torch.equal(half.to(weight.dtype), weight) else weight.to("cpu", copy=True)


def _fingerprint(model: Model, adapters: bool = False) -> int:
    """Returns a checksum of some values spread over each weight."""
    named = model.named_parameters()
    weights = (p.detach().flatten() for name, p in named if adapters or not name.endswith(lora.PARTS))
    return zlib.crc32(b"".join(x[:: len(x) // 61 + 1].float().cpu().numpy().tobytes() for x in weights))
