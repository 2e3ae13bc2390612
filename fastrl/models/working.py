"""A native model's weights as its products read them: joined, and in the products' dtype.

The training pass and an engine multiply by the very same tensors. A model with no `WorkingWeights` has
each layer's made when that layer runs, which costs a little time, keeps no memory and cannot be out of date.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrl.models import lora
from fastrl.models.families import describe, why_not_native
from fastrl.models.loading import Model
from fastrl.models.spec import EMBEDDING, HEAD, DecoderSpec, LayerSpec
from fastrl.ops import backends
from fastrl.ops.rounding import narrow

EXPERTS = ("experts_gate_up", "experts_down")

_ATTACHED: weakref.WeakKeyDictionary[Model, "WorkingWeights"] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Projection:
    """y = x weight^T + bias + (x a^T) b^T. `a` stacks the adapters' A; their scaled B are b's diagonal.

    For experts, each has a leading axis of them, and any strides.
    """

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None


@dataclass(frozen=True)
class LayerWeights:
    """One field for each role of `LayerSpec`. Tensors are canonical, and never narrowed.

    A role that the layer does not have is None, and the block that has a role knows so from its spec.
    """

    qkv: Projection
    output: Projection
    attention_norm: Tensor
    mlp_norm: Tensor
    gate_up: Any = None
    down: Any = None
    router: Any = None
    shared_gate: Any = None
    experts_gate_up: Any = None
    experts_down: Any = None
    q_norm: Any = None
    k_norm: Any = None
    attention_out_norm: Any = None
    mlp_out_norm: Any = None
    sinks: Any = None
    conv: Any = None
    a_log: Any = None
    dt_bias: Any = None
    delta_norm: Any = None


@dataclass(frozen=True)
class LayerSource:
    """What a layer's weights are made from."""

    spec: DecoderSpec
    index: int
    parameters: dict[str, Tensor]
    scales: dict[str, float]  # of the adapters that count, by their matrices' names

    @classmethod
    def of(cls, layer: Any, spec: DecoderSpec, index: int, even_if_off: bool = False) -> "LayerSource":
        matrices = lora.matrices(layer).items()
        scales = {name: matrix.scale for name, matrix in matrices if matrix.module.lora_on or even_if_off}
        idle = {part for name, _ in matrices if name not in scales for part in lora.parts_of(name)}
        return cls(spec, index, {name: p for name, p in layer.named_parameters() if name not in idle}, scales)

    @property
    def layer(self) -> LayerSpec:
        return self.spec.layers[self.index]

    def blocks(self, role: str) -> list[tuple[str, slice, slice | None]]:
        """Each part of a projection: its path, its outputs, and its adapter's place among the ranks."""
        blocks, row, rank = [], 0, 0
        for path in self.layer.projections[role]:
            rows = slice(row, row := row + len(self.parameters[f"{path}.weight"]))
            ranks = None
            if f"{path}.weight" in self.scales:
                ranks = slice(rank, rank := rank + len(self.parameters[f"{path}.{lora.A}"]))
            blocks.append((path, rows, ranks))
        return blocks

    def weights(self, dtype: torch.dtype, into: LayerWeights | None = None) -> LayerWeights:
        fields: dict[str, Any] = {
            role: self._projection(role, dtype, getattr(into, role, None)) for role in self.layer.projections
        }
        for role, name in self.layer.tensors.items():
            if role in EXPERTS:
                fields[role] = self._experts(role, dtype, getattr(into, role, None))
            elif not role.startswith(EXPERTS):
                tensor = self.spec.canonical(role, self.parameters[name].detach())
                fields[role] = _join({name: tensor}, wide(dtype), getattr(into, role, None))
        return LayerWeights(**fields)

    def _projection(self, role: str, dtype: torch.dtype, into: Projection | None) -> Projection:
        paths = self.layer.projections[role]
        names = [f"{path}.weight" for path in paths]
        held = held_in(dtype, *map(self.parameters.__getitem__, names))
        weight = self._joined(names, held, into and into.weight)
        bias = self._joined([f"{path}.bias" for path in paths], dtype, into and into.bias)
        adapted = [(path, rows, ranks) for path, rows, ranks in self.blocks(role) if ranks]
        if not adapted:
            return Projection(weight, bias, None, None)
        a = self._joined([f"{path}.{lora.A}" for path, *_ in adapted], dtype, into and into.a)
        b: Any = into.b if into else a.new_zeros(len(weight), len(a))
        for path, rows, ranks in adapted:
            name, scale = f"{path}.{lora.B}", self.scales[f"{path}.weight"]
            narrow(self.parameters[name], self._full(name), out=b[rows, ranks], scale=scale)
        return Projection(weight, bias, a, b)

    def _experts(self, role: str, dtype: torch.dtype, into: Any) -> Projection:
        name, turned = self.layer.tensors[role], partial(self.spec.canonical, role, index=self.index)
        held = held_in(dtype, self.parameters[name])
        weight = turned(self._joined([name], held, into and turned(into.weight)))
        bias = self._joined([self.layer.tensors.get(f"{role}_bias", "")], dtype, into and into.bias)
        if name not in self.scales:
            return Projection(weight, bias, None, None)
        of_a, of_b = lora.parts_of(name)
        a, b = lora.by_expert(
            self._joined([of_a], dtype, into and into.a.flatten(0, 1)),
            narrow(self.parameters[of_b], self._full(of_b), dtype, scale=self.scales[name]),
            len(weight),
        )
        return Projection(weight, bias, a, into.b.copy_(b) if into else b.contiguous())

    def _joined(self, names: Sequence[str], dtype: torch.dtype, into: Any) -> Any:
        if names[0] not in self.parameters:
            return None
        return _join({self._full(name): self.parameters[name] for name in names}, dtype, into)

    def _full(self, name: str) -> str:
        return f"model.layers.{self.index}.{name}"


class WorkingWeights:
    """Keeps all of a model's, at fixed addresses. From now on its packed passes use them, in this dtype.

    Make them on the model's final device, after any adapter is added. Parameters that have this dtype already
    become views of them, so a frozen base is stored once. Call `refresh` whenever parameters have changed.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        if reason := why_not_native(model):
            raise ValueError(f"only native models have working weights, and {reason}")
        self.spec, self.dtype = describe(model), dtype
        self._body, self._lm_head = model.model, model.lm_head  # not the model, which would never be freed
        self._tables = [module._parameters for module in model.modules() if module._parameters]
        self._names = [list(table) for table in self._tables]
        self.layers: list[LayerWeights] = []
        with torch.inference_mode(False):
            table, head = self._body.embed_tokens.weight, self._lm_head.weight
            self.embedding = _join({EMBEDDING: table}, held_in(dtype, table))
            self.head = self.embedding if self.spec.tied else _join({HEAD: head}, held_in(dtype, head))
            self.final_norm = _join({"": self._final_norm()}, wide(dtype))
            for source in self._sources():
                self.layers.append(source.weights(dtype))
                _share(source, self.layers[-1])
        self._stamp = self._present_stamp()
        self.attach(model)

    def attach(self, model: Model) -> None:
        """Has a model's passes use them. It must have the same parameters, with the adapter or without."""
        _ATTACHED[model] = self

    @staticmethod
    def of(model: Model) -> "WorkingWeights | None":
        return _ATTACHED.get(model)

    @staticmethod
    def detach(model: Model) -> None:
        """Its passes go back to making each layer's weights as they need them."""
        _ATTACHED.pop(model, None)

    def refresh(self) -> None:
        if [list(table) for table in self._tables] != self._names:
            raise RuntimeError("the model has gained or lost an adapter since its working weights were made")
        _join({EMBEDDING: self._body.embed_tokens.weight}, self.dtype, self.embedding)
        if not self.spec.tied:
            _join({HEAD: self._lm_head.weight}, self.dtype, self.head)
        _join({"": self._final_norm()}, self.final_norm.dtype, self.final_norm)
        for source, layer in zip(self._sources(), self.layers, strict=True):
            source.weights(self.dtype, layer)
        self._stamp = self._present_stamp()

    def catch_up(self) -> bool:
        """Refreshes if torch has recorded a change. It records none for `.data`, or for a fused optimiser."""
        if changed := self._stamp != self._present_stamp():
            self.refresh()
        return changed

    def _present_stamp(self) -> list[tuple[int, int]]:
        return [(p.data_ptr(), p._version) for table in self._tables for p in table.values() if p is not None]

    def _sources(self) -> list[LayerSource]:
        return [LayerSource.of(x, self.spec, i, even_if_off=True) for i, x in enumerate(self._body.layers)]

    def _final_norm(self) -> Tensor:
        return self.spec.canonical("final_norm", self._body.norm.weight.detach())


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the residual stream and the norms, beside products in `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def held_in(dtype: torch.dtype, *parts: Tensor) -> torch.dtype:
    """The dtype of a matrix for products in `dtype`. A CPU widens a frozen one as it reads it."""
    stored = parts[0].dtype
    frozen = all(part.is_cpu and part.dtype == stored and not part.requires_grad for part in parts)
    return stored if frozen and (dtype, stored.itemsize) == (torch.float32, 2) else dtype


def _join(parts: Mapping[str, Tensor], dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    """The parts one below the other. A lone one of this dtype is not copied, nor one that is in its place."""
    if into is None:
        name, first = next(iter(parts.items()))
        if len(parts) == 1:
            return narrow(first, name, dtype).contiguous()
        into = first.new_empty(sum(map(len, parts.values())), *first.shape[1:], dtype=dtype)
    row = 0
    for name, part in parts.items():
        place = into[row : (row := row + len(part))]
        if part.dtype != into.dtype or part.data_ptr() != place.data_ptr():
            narrow(part, name, out=place)
    return into


def _share(source: LayerSource, layer: LayerWeights) -> None:
    for role in source.layer.projections:
        for path, rows, _ in source.blocks(role):
            parameter, joined = source.parameters[f"{path}.weight"], getattr(layer, role).weight
            if parameter.dtype == joined.dtype:
                if parameter.data_ptr() != joined[rows].data_ptr():
                    _page_out(parameter)
                parameter.data = joined[rows]


def _page_out(copied: Tensor) -> None:
    """A checkpoint stays mapped while any of its tensors lives, so it would hold a second copy."""
    mapped = copied.is_cpu and copied.is_contiguous() and not copied.untyped_storage().resizable()
    if mapped and backends.obstacle("cpu", "cpu") is None:
        backends.kernels("cpu").native.page_out(copied.detach().flatten().view(torch.int8), copied.nbytes)
