"""Weights as the CPU's decoder reads them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.engine.pages import round_up
from fastrl.engine.weights import MATRICES, Place, Plain, Role, Shapes
from fastrl.models.working import Projection

CPU = torch.device("cpu")
_ROUTING = ("router", "shared_gate")  # stay float32: they are small, and rounding would change choices
_CACHE_LINE = 16  # floats


def allocate(cpu: Any, *shape: int) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device=CPU)
    cpu.native.expect_to_fill(tensor, tensor.nbytes)
    return tensor


class Packed:
    """A matrix, or one for each expert, cut into panels of a few outputs for csrc/cpu/packed_linear.h."""

    data: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, cpu: Any) -> None:
        self.shape, self.stored, self.cpu, self.kernels = shape, dtype, cpu, cpu.active
        self.dtype = torch.float32 if dtype == torch.int8 else dtype
        *experts, outputs, inputs = shape
        matrices, width, self.per_word = math.prod(experts), self.kernels.panel_width, 4 // dtype.itemsize
        panels = -(-outputs // width)
        self.words = (matrices, panels, -(-inputs // self.per_word), width, 1)
        self.scales = allocate(cpu, matrices, panels * width).zero_() if dtype == torch.int8 else None

    def lie_in(self, memory: Tensor) -> None:
        self.data = memory[: math.prod(self.words)].view(self.words).view(self.stored)

    def write(self, tensor: Tensor) -> None:
        for index, given in enumerate(tensor.detach() if tensor.dim() == 3 else [tensor.detach()]):
            matrix = given.to(CPU, self.dtype).contiguous()
            if spare := -self.shape[-1] % self.per_word:
                matrix = functional.pad(matrix, (0, spare))
            elif matrix.storage_offset() % self.per_word:
                matrix = matrix.clone()
            if self.scales is not None:
                floats, matrix = matrix, torch.empty_like(matrix, dtype=torch.int8)
                self.kernels.quantize_weight(self.cpu.threads(), floats, matrix, self.scales[index])
            self.kernels.pack_weight(self.cpu.threads(), matrix.view(torch.float32), self.data[index])

    def read(self) -> Tensor:
        matrices = self.data.transpose(2, 3).flatten(3).flatten(1, 2)
        if self.scales is not None:
            matrices = matrices * self.scales[..., None]
        return matrices[:, : self.shape[-2], : self.shape[-1]].reshape(self.shape)


def make_places(shapes: Shapes, dtype: torch.dtype, cpu: Any) -> tuple[dict[Role, Place], Tensor]:
    """The places, and the one block that all matrices lie in, which is large enough for huge pages."""
    packed = {
        role: Packed(shape, torch.float32 if role[1] in _ROUTING else dtype, cpu)
        for role, shape in shapes.items()
        if role[1] in MATRICES
    }
    sizes = [round_up(math.prod(place.words), _CACHE_LINE) for place in packed.values()]
    memory = allocate(cpu, sum(sizes))
    for place, part in zip(packed.values(), memory.split(sizes), strict=True):
        place.lie_in(part)
    plain = {
        role: Plain(allocate(cpu, *shape[::-1]).T if role[1] == "conv" else allocate(cpu, *shape))
        for role, shape in shapes.items()
        if role not in packed
    }
    return {**packed, **plain}, memory


def native_fields(places: dict[str, Any]) -> dict[str, Any]:
    """Some roles, as the structs of csrc/cpu/decoder.h take them."""
    fields = {role: place.data for role, place in places.items()}
    for role in places.keys() & MATRICES:
        fields[role] = {
            "panels": fields[role],
            "scales": places[role].scales,
            "bias": fields.get(f"{role}_bias"),
        }
    return fields


def shared_fields(weights: Mapping[str, Any], kept: Mapping[str, Tensor]) -> dict[str, Any]:
    """The same for some of a learner's working weights, with the places for the results that it keeps."""
    fields = dict(weights)
    for role, tensor in weights.items():
        if role in MATRICES and tensor is not None:
            parts = vars(tensor) if isinstance(tensor, Projection) else {"weight": tensor}
            fields[role] = parts | {"kept": kept.get(role)}
    if fields.get("conv") is not None:
        fields["conv"] = fields["conv"].T.contiguous().T
    return fields | {name: kept.get(name) for name in ("attended", "lse", "mixture", "chosen")}
