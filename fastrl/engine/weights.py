"""The engine's own copy of a model's weights: by role, joined, and refreshed in place."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from fastrl.models.loading import Model
from fastrl.models.spec import EMBEDDING, FINAL_NORM, HEAD, DecoderSpec
from fastrl.models.working import LayerWeights, Projection
from fastrl.ops import checks as check
from fastrl.ops.rounding import narrow

Role = tuple[int | None, str]  # a layer, or None for the whole model, and a role in it
Shapes = Mapping[Role, tuple[int, ...]]
LINEAR = ("qkv", "output", "gate_up", "down", "router", "shared_gate", "experts_gate_up", "experts_down")
MATRICES = (*LINEAR, "embedding", "head")


class WeightNames:
    """What an update may hold. It is checked whole first, so that a bad one changes nothing."""

    def __init__(self, model: Model) -> None:
        first_name: dict[int, str] = {}  # a tied tensor has two
        self._expected = {
            name: (first_name.setdefault(id(tensor), name), tensor.shape, tensor.is_floating_point())
            for name, tensor in model.state_dict(keep_vars=True).items()
        }

    def checked(self, given: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The same tensors, with a tied one once and under its first name."""
        try:
            tensors = dict(given)
        except (TypeError, ValueError):
            raise TypeError("weights must come with their names, as from model.named_parameters()") from None
        if not tensors:
            raise ValueError("no weights were given; an iterator such as named_parameters() works only once")
        result: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if name not in self._expected:
                raise ValueError(f"the model has no weight named {name!r}")
            first_name, shape, floating = self._expected[name]
            check.tensor(name, tensor, check.FLOATS if floating else check.NUMBERS, shape)
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device, so it has no values")
            twin = result.setdefault(first_name, tensor)
            if twin.data_ptr() != tensor.data_ptr() and not torch.equal(twin, tensor.to(twin)):
                raise ValueError(f"{first_name} is tied in this model, but its names have different values")
        return result


class Place(Protocol):
    """Holds one role's tensor, in whatever layout its kernels want."""

    dtype: torch.dtype  # that `write` takes without rounding it again

    def write(self, tensor: Tensor) -> None: ...

    def read(self) -> Tensor: ...


class Plain:
    def __init__(self, data: Tensor) -> None:
        self.data, self.dtype = data, data.dtype

    def write(self, tensor: Tensor) -> None:
        self.data.copy_(tensor)

    def read(self) -> Tensor:
        return self.data


class Weights:
    """`places` has the roles of `DecoderSpec.names` that the model has, and "embedding", "head" and
    "final_norm". Each holds the `canonical` form of its parameters, and `allocate` makes them all."""

    def __init__(
        self,
        spec: DecoderSpec,
        shapes: Mapping[str, torch.Size],
        allocate: Callable[[Shapes], dict[Role, Place]],
    ) -> None:
        sources: dict[Role, tuple[str, ...]] = {
            (None, "embedding"): (EMBEDDING,),
            (None, "final_norm"): (FINAL_NORM,),
        }
        if not spec.tied:
            sources[None, "head"] = (HEAD,)
        for index in range(len(spec.layers)):
            sources |= {(index, role): names for role, names in spec.names(index).items()}
        self.spec, self._shapes = spec, shapes
        self._sources = {role: names for role, names in sources.items() if any(n in shapes for n in names)}
        self.places = allocate({role: self._shape(role) for role in self._sources})
        self.places.setdefault((None, "head"), self.places[None, "embedding"])

    def _canonical(self, role: Role, tensor: Tensor) -> Tensor:
        return self.spec.canonical(role[1], tensor, role[0] or 0)

    def _shape(self, role: Role) -> tuple[int, ...]:
        shapes = [self._shapes[name] for name in self._sources[role]]
        joined = torch.empty(sum(shape[0] for shape in shapes), *shapes[0][1:], device="meta")
        return tuple(self._canonical(role, joined).shape)

    @classmethod
    def dense(
        cls, spec: DecoderSpec, shapes: Mapping[str, torch.Size], dtype: torch.dtype, device: torch.device
    ) -> "Weights":
        """Plain tensors, which the properties below offer in the form of `WorkingWeights`."""

        def place(role: str, shape: tuple[int, ...]) -> Place:
            own = dtype if role.removesuffix("_bias") in MATRICES else torch.float32
            return Plain(torch.empty(shape, dtype=own, device=device))

        return cls(spec, shapes, lambda wanted: {role: place(role[1], wanted[role]) for role in wanted})

    @property
    def embedding(self) -> Tensor:
        return self.places[None, "embedding"].read()

    @property
    def head(self) -> Tensor:
        return self.places[None, "head"].read()

    @property
    def final_norm(self) -> Tensor:
        return self.places[None, "final_norm"].read()

    def of_layer(self, index: int | None) -> dict[str, Any]:
        return {role: place for (layer, role), place in self.places.items() if layer == index}

    @functools.cached_property
    def layers(self) -> list[LayerWeights]:
        def layer(index: int) -> LayerWeights:
            own = {role: place.read() for role, place in self.of_layer(index).items()}
            for role in own.keys() & LINEAR:
                own[role] = Projection(own[role], own.pop(f"{role}_bias", None), None, None)
            return LayerWeights(**own)

        return [layer(index) for index in range(len(self.spec.layers))]

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], consume: bool = False) -> None:
        """Copies in those that are given, and keeps the rest. With `consume`, each is emptied once read."""
        for role, names in self._sources.items():
            place = self.places[role]
            parts = {name: narrow(tensors[name], name, place.dtype) for name in names if name in tensors}
            if 0 < len(parts) < len(names):
                current = place.read().split([self._shapes[name][0] for name in names])
                parts = {name: parts.get(name, old) for name, old in zip(names, current, strict=True)}
            if parts:
                place.write(self._canonical(role, _join(list(parts.values()))))
            for name in names if consume else ():
                tensors[name].data = tensors[name].new_empty(0)


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.to(parts[0].device) for part in parts]) if len(parts) > 1 else parts[0]
