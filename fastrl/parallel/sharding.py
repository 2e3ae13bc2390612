"""FSDP2 for the packed pass, which reads a layer's parameters without calling the layer."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module, Parameter

from fastrl.models.loading import Model
from fastrl.parallel.ranks import Ranks

T = TypeVar("T")


class Shards:
    """Shards a model in place, moving a layer at a time to the rank's device.

    Weights are gathered in the type in which they are stored: FSDP's own cast rounds to nearest, which
    would hide a small step, and would also round the residual stream and the rotation that a layer is given.
    """

    def __init__(self, model: Model, ranks: Ranks, replicated: Collection[Parameter] = ()) -> None:
        from torch.distributed import device_mesh, fsdp
        from transformers.modeling_layers import GradientCheckpointingLayer

        layers: list[Any] = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
        if not layers:
            raise ValueError(f"fsdp cannot find the layers of {type(model).__name__}")
        self._ranks, self._root = ranks, _Root(model)
        mesh = device_mesh.init_device_mesh(ranks.device.type, (ranks.size,))
        for module in [*reversed(layers), self._root]:  # inner ones first
            unit = fsdp.fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=module is not self._root,  # the output layer runs after the call
                mp_policy=fsdp.MixedPrecisionPolicy(cast_forward_inputs=False),
                ignored_params=set(replicated),
            )
            unit.set_gradient_divide_factor(1.0)  # a loss is divided by the whole batch's count already
            unit.set_force_sum_reduction_for_comms(True)
        for layer in layers:
            layer.with_weights = _call  # see models/hidden.py
            fsdp.register_fsdp_forward_method(layer, "with_weights")

    def run(self, forward: Callable[[], T]) -> T:
        """Runs a pass on every rank at once. Its result is an object whose attributes hold its tensors.

        The weights outside the layers stay whole until the backward pass or `release`.
        """
        results: list[T] = []

        def tensors() -> list[Tensor]:  # FSDP hooks its backward pass to what the call returns
            results.append(forward())
            return [value for value in vars(results[0]).values() if isinstance(value, Tensor)]

        with self._ranks.in_lockstep():
            self._root(tensors)
        return results.pop()

    def release(self) -> None:
        self._root.reshard()  # type: ignore[operator]


class _Root(Module):
    """FSDP changes the class of what it shards, and a model is known by its class, so this stands in."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "placements")


def whole(tensor: Any) -> Tensor:
    """Returns all of a tensor, without its graph. If it is sharded, every rank must ask at once."""
    result: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return result


def fill(tensor: Any, values: Tensor) -> None:
    """Copies `values` into a tensor, or only this rank's slice of them if the tensor is sharded."""
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(values)


class Gathered(Mapping[str, Tensor]):
    """A model's weights, each put together when it is asked for. All ranks must ask in the same order."""

    def __init__(self, model: Model) -> None:
        self._parameters = dict(model.named_parameters())

    def __getitem__(self, name: str) -> Tensor:
        return whole(self._parameters[name])

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)
