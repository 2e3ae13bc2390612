"""What a token of a training pass costs in memory, and so how far a micro-batch can stretch."""

from dataclasses import dataclass, replace

import torch

from fastrl.models.hidden import native_spec
from fastrl.models.loading import Model
from fastrl.models.spec import Attention, DecoderSpec, Dense, LayerSpec
from fastrl.models.trunk import shared_width

RECOMPUTED = 1 / 3  # what running a layer's forward pass again adds to its work
# With checkpointing there is no memory left to gain, so this many times its longest episode is planned for a
# group. Without that, each sample of a long prompt would be a micro-batch of its own.
BESIDE_A_PROMPT = 1.5


@dataclass(frozen=True)
class PassMemory:
    """Bytes for each token. Only a native model's are known: any other runs on `padded` rows."""

    padded: bool = False
    layers: int = 0  # that are not recomputed already
    kept: int = 0  # by a layer, for its backward pass
    input: int = 0  # all that a recomputed layer keeps
    temporary: int = 0  # while one layer's backward pass runs
    shared: int = 0  # by all layers, of a prompt that micro-batches share; 0 if they cannot

    @classmethod
    def of(cls, model: Model, dtype: torch.dtype) -> "PassMemory":
        """`dtype` is that of the products."""
        if not (spec := native_spec(model)):
            return cls(padded=True)
        layers = sum(not layer.gradient_checkpointing for layer in model.model.layers)
        return replace(cls.of_spec(spec, dtype), layers=layers)

    @classmethod
    def of_spec(cls, spec: DecoderSpec, dtype: torch.dtype) -> "PassMemory":
        sizes, size = [_widths(spec, layer) for layer in spec.layers], dtype.itemsize
        return cls(
            layers=len(sizes),
            kept=sum(4 * wide + size * narrow for wide, narrow, _ in sizes) // len(sizes),
            input=4 * spec.hidden,
            temporary=12 * spec.hidden + size * max(passing for *_, passing in sizes),
            shared=(size + 4) * sum(shared_width(layer.mixer) for layer in spec.layers),
        )

    def most_tokens(self, budget: int, longest: int) -> int:
        """How many fit where the budget or the longest episode does, once enough layers are recomputed."""
        room = max(budget, longest)
        if self.layers:
            return max(room, room * self._peak(0) // self._peak(self.layers))
        return max(room, int(BESIDE_A_PROMPT * longest)) if self.kept else room

    def layers_to_recompute(self, tokens: int, room: int) -> int:
        """The fewest with which `tokens` take no more memory than `room` do, or else all."""
        fitting = (
            count for count in range(self.layers) if tokens * self._peak(count) <= room * self._peak(0)
        )
        return next(fitting, self.layers)

    def work(self, tokens: int, room: int) -> float:
        return tokens * (1 + RECOMPUTED * self.layers_to_recompute(tokens, room) / max(1, self.layers))

    def _peak(self, recomputed: int) -> int:
        """The first layers are the recomputed ones, so the others have let go before any runs again."""
        return max(1, self.layers - recomputed) * self.kept + recomputed * self.input + self.temporary


def _widths(spec: DecoderSpec, layer: LayerSpec) -> tuple[int, int, int]:
    """How many values it keeps in float32 and in the products' dtype, and makes in its backward pass."""
    mixer, block, wide = layer.mixer, layer.feed_forward, len(layer.norms) * spec.hidden
    if isinstance(mixer, Attention):
        wide, passing = wide + mixer.heads, 0
        narrow = ((2 + mixer.gated) * mixer.heads + 2 * mixer.kv_heads) * mixer.head_size
    else:
        narrow = sum(mixer.widths) + mixer.widths[1]
        passing = narrow + 3 * mixer.channels
    if isinstance(block, Dense):
        return wide, narrow + 2 * block.inner, max(passing, 3 * block.inner)
    inner = block.top_k * block.inner + block.shared_inner
    return wide + 2 * block.top_k, narrow + 2 * inner + block.count, max(passing, 4 * inner)
