"""A prompt that several micro-batches share: what its layers give to later tokens, and the gradient of that.

A pass over the prompt alone records each mixer's inputs, which for attention are the keys and values. The
micro-batches that leave the prompt out read those, and add up their gradient. The last one holds the prompt,
and takes that gradient back through it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.models.spec import Attention, DeltaNet
from fastrl.types import PackedBatch


def shared_width(mixer: Attention | DeltaNet) -> int:
    """How many of the last columns of `qkv` later tokens depend on."""
    return 2 * mixer.kv_heads * mixer.head_size if isinstance(mixer, Attention) else mixer.inputs


class Trunk:
    """Of one prompt under one set of weights. Both dicts are by layer."""

    def __init__(self) -> None:
        self._inputs: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}

    def forward(self, batch: PackedBatch, layer: int, mixer: Attention | DeltaNet, qkv: Tensor) -> Tensor:
        """Returns `qkv` for every token that the mixer sees."""
        if batch.trunk is None:
            self._inputs[layer] = qkv[:, -shared_width(mixer) :].clone()
        elif batch.left_out:
            shared = self._inputs[layer]
            return torch.cat([functional.pad(shared, (qkv.shape[1] - shared.shape[1], 0)), qkv])
        else:
            self._inputs.clear()
        return qkv

    def backward(self, batch: PackedBatch, layer: int, mixer: Attention | DeltaNet, grad: Tensor) -> Tensor:
        """Returns the gradient of `qkv` for the batch's own tokens."""
        assert batch.trunk is not None
        shared, total = grad[: len(batch.trunk.tokens), -shared_width(mixer) :], self._grads.pop(layer, None)
        if batch.left_out:
            wide = torch.promote_types(grad.dtype, torch.float32)
            self._grads[layer] = shared.to(wide, copy=True) if total is None else total.add_(shared)
        elif total is not None:
            shared.add_(total)
        return grad[batch.left_out :]


def whole_forest(batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Returns `positions` and `subtree_end`, with the tokens that the batch leaves out put back."""
    if not (batch.trunk and (count := batch.left_out)):
        return batch.positions, batch.subtree_end
    ends = functional.pad(batch.subtree_end + count, (count, 0), value=count + len(batch.tokens))
    return torch.cat([batch.trunk.positions, batch.positions]), ends


def with_zeros(batch: PackedBatch, own: Tensor) -> Tensor:
    """Puts rows of zeros in the place of the tokens that the batch leaves out."""
    return torch.cat([own.new_zeros(batch.left_out, *own.shape[1:]), own]) if batch.left_out else own
