"""The cache as GPU kernels read it: views of one flat tensor."""

import math

import torch
from torch import Tensor

from fastrl.engine.cache import POOLS, STATES, Layout, Sizes
from fastrl.models.spec import Attention, DecoderSpec, DeltaNet
from fastrl.reference.paged import PAGE_SIZE

_COPIES_AT_ONCE = 32  # pages, each of which passes through a temporary


def gpu_layout(spec: DecoderSpec, dtype: torch.dtype) -> Layout:
    def page_bytes(mixer: Attention) -> int:
        return 2 * mixer.kv_heads * PAGE_SIZE * mixer.head_size * dtype.itemsize

    def state_bytes(net: DeltaNet) -> int:
        return 64 * math.ceil(sum(map(math.prod, _state_shapes(net))) / 16)

    return Layout(spec, page_bytes, state_bytes)


def _state_shapes(net: DeltaNet) -> tuple[tuple[int, ...], ...]:
    return (net.value_heads, net.key_size, net.value_size), (net.conv_width - 1, net.channels)


class GpuCache:
    """Pages are [layers, 2, pages, values], and states [slots, layers, floats]."""

    def __init__(self, memory: Tensor, layout: Layout, sizes: Sizes) -> None:
        self._places, self._pools = layout.places, {}
        for pool, part in zip(POOLS, layout.split(memory, sizes), strict=True):
            if layers := layout.layers[pool]:
                self._pools[pool] = (
                    part.view(torch.float32).view(sizes[pool], layers, -1)
                    if pool == STATES
                    else part.view(layers, 2, sizes[pool], -1)
                )

    def pages(self, index: int, mixer: Attention) -> tuple[Tensor, ...]:
        """A layer's keys and values."""
        pool, place = self._places[index]
        return self._pools[pool][place].unflatten(2, (mixer.kv_heads, PAGE_SIZE, -1)).unbind()

    def states(self, index: int, net: DeltaNet) -> tuple[Tensor, Tensor]:
        """A layer's matrices, and its convolution's last inputs."""
        slots, (matrices, history) = self._pools[STATES][:, self._places[index][1]], _state_shapes(net)
        first, second = math.prod(matrices), math.prod(history)
        return slots[:, :first].unflatten(1, matrices), slots[:, first : first + second].unflatten(1, history)

    def copy_pages(self, pool: int, copies: Tensor) -> None:
        if pool in self._pools:
            pages = self._pools[pool].view(torch.int64)  # wide elements copy faster
            for sources, targets in (part.T for part in copies.long().split(_COPIES_AT_ONCE)):
                pages.index_copy_(2, targets, pages.index_select(2, sources))

    def copy_state(self, source: int, target: int) -> None:
        self._pools[STATES][target].copy_(self._pools[STATES][source])
