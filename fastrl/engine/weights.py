"""The engine's own copy of a model's weights: stacked over layers, fused, and refreshed in place."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from fastrl.models.architecture import NORMS, PROJECTIONS, Architecture
from fastrl.models.loading import Model
from fastrl.ops import _checks as check

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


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


class Stack(Protocol):
    """One tensor for each layer, in whatever layout its kernels want."""

    def write(self, layer: int, tensor: Tensor) -> None: ...

    def read(self, layer: int) -> Tensor: ...


class DenseStack:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty(shape, dtype=dtype, device=device)

    def write(self, layer: int, tensor: Tensor) -> None:
        self.data[layer] = tensor

    def read(self, layer: int) -> Tensor:
        return self.data[layer]


class Weights:
    """`stacks` has the keys of PROJECTIONS and NORMS that the model has, with "_bias" for biases, and
    "embedding", "head" and "final_norm". `allocate(key, shape)` makes each."""

    def __init__(
        self,
        architecture: Architecture,
        shapes: Mapping[str, torch.Size],
        allocate: Callable[[str, tuple[int, ...]], Stack],
    ) -> None:
        layers = [f"model.layers.{i}" for i in range(len(architecture.windows))]
        sources = {"embedding": [[EMBEDDING]], "final_norm": [["model.norm.weight"]]}
        if not architecture.tied:
            sources["head"] = [[HEAD]]
        for key, paths in PROJECTIONS.items():
            sources[key] = [[f"{layer}.{path}.weight" for path in paths] for layer in layers]
            sources[f"{key}_bias"] = [[f"{layer}.{path}.bias" for path in paths] for layer in layers]
        for key, path in NORMS.items():
            sources[key] = [[f"{layer}.{path}.weight"] for layer in layers]
        self._sources = {key: names for key, names in sources.items() if names[0][0] in shapes}
        self._shapes = shapes
        self.stacks = {
            key: allocate(
                key, (len(names), sum(shapes[name][0] for name in names[0]), *shapes[names[0][0]][1:])
            )
            for key, names in self._sources.items()
        }
        self.stacks.setdefault("head", self.stacks["embedding"])

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Copies in those that are given, and keeps the rest."""
        for key, layers in self._sources.items():
            stack = self.stacks[key]
            for layer, names in enumerate(layers):
                parts = [tensors[name] for name in names if name in tensors]
                if 0 < len(parts) < len(names):
                    current = stack.read(layer).split([self._shapes[name][0] for name in names])
                    parts = [tensors.get(name, old).to(old) for name, old in zip(names, current, strict=True)]
                if parts:
                    stack.write(layer, _join(parts))


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.to(parts[0].device) for part in parts]) if len(parts) > 1 else parts[0]
