"""FSDP2 for the packed pass, which reads a layer's parameters without calling the layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn import Module, Parameter
from transformers.modeling_layers import GradientCheckpointingLayer

from fastrl.models.loading import Model


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Root(Module):
    """FSDP changes the class of what it shards, and a model is known by its class. So this stands in."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def shard(model: Model, device: torch.device, size: int, bfloat16: bool) -> Root:
    """In place, moving a layer at a time to `device`. Any pass must then be `root(function, *args)`."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise ValueError(f"fsdp cannot find the layers of {type(model).__name__}")
    mesh, root = init_device_mesh(device.type, (size,)), Root(model)
    precision = MixedPrecisionPolicy(torch.bfloat16 if bfloat16 else None, reduce_dtype=torch.float32)
    for module in [*reversed(layers), root]:  # inner ones first
        unit = fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
        unit.set_gradient_divide_factor(1.0)  # the loss is divided by the whole batch's count already
        unit.set_force_sum_reduction_for_comms(True)
    for layer in layers:
        layer.with_weights = _call  # see models/hidden.py
        register_fsdp_forward_method(layer, "with_weights")
    return root


def is_sharded(tensor: Tensor | None) -> bool:
    return isinstance(tensor, DTensor)


class Gathered(Mapping[str, Tensor]):
    """A model's weights, each put together when it is asked for. All ranks must ask in the same order."""

    def __init__(self, model: Model) -> None:
        self._shards = dict(model.named_parameters())

    def __getitem__(self, name: str) -> Tensor:
        whole: Tensor = self._shards[name].detach().full_tensor()
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)


@contextlib.contextmanager
def holding(model: Model, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """`model` has these whole tensors in place of its shards, for as long as it takes to save it."""
    whole = {id(model.get_parameter(name)): Parameter(weight, False) for name, weight in weights.items()}
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, shard in list(module.named_parameters(recurse=False)):
                undo.callback(functools.partial(setattr, module, name, shard))
                setattr(module, name, whole.get(id(shard), shard))
        yield
