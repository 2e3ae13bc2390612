"""What a CPU engine has computed for each token, kept so that the training pass need not compute it again.

Only the results of the costly steps are kept: the products, attention, and the logits. All that lies between
them is cheap, and the pass makes it again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl.models.spec import Attention, DecoderSpec, Experts
from fastrl.ops import backends, buffers
from fastrl.types import PackedBatch

ROOT, ABSENT = -2, -1  # in place of a slot: what comes before a first token, and a token that is not kept
_CACHE_LINE = 64


class KeptActivations:
    """A token has a slot, which is found from its id and the slot of the token before it.

    Slots fill one block of `budget` bytes from the front, and logits fill it from the back. The system backs
    only the part that has been used. Whoever changes the weights must `clear` it.
    """

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, budget: int) -> None:
        shapes = [_shapes(spec, index, dtype) for index in range(len(spec.layers))]
        sizes = [_padded(width * kind.itemsize) for layer in shapes for width, kind in layer.values()]
        self.slot_bytes, self._logit_bytes = bytes_per_token(spec, dtype)
        self._vocab, self._budget = spec.vocab, budget - budget % _CACHE_LINE
        self._keeps_logits = spec.logit_cap is None  # the engine's have been capped already
        with torch.inference_mode(False):
            memory = torch.empty(self._budget // 4, dtype=torch.float32, device="cpu")
            backends.kernels("cpu").native.expect_to_fill(memory, memory.nbytes)
            slots = memory[: self._budget // self.slot_bytes * self.slot_bytes // 4].view(
                -1, self.slot_bytes // 4
            )
            parts = iter(slots.split([size // 4 for size in sizes], 1))
            # For each layer, [slots, width] by the name of the result.
            self.layers = [
                {name: next(parts).view(kind)[:, :width] for name, (width, kind) in layer.items()}
                for layer in shapes
            ]
            back = memory[self._budget % self._logit_bytes // 4 :]
            self.logits = back.view(-1, self._logit_bytes // 4)[:, : spec.vocab]
        self.open = True  # whether it takes more tokens
        self.epoch = 0
        self.clear()

    def clear(self) -> None:
        self._slots: dict[int, int] = {}
        self._logit_rows: dict[int, int] = {}  # by slot
        self.epoch += 1

    def __len__(self) -> int:
        return len(self._slots)

    def find(self, tokens: Iterable[int], slot: int = ROOT) -> int:
        """The slot of the last of `tokens`, which follow the token in `slot`."""
        for token in tokens:
            if (slot := self._slots.get(slot * self._vocab + token, ABSENT)) == ABSENT:
                break
        return slot

    def add(self, token: int, before: int) -> int:
        """Returns a slot for a token that has none. The caller must fill it."""
        if before == ABSENT or not self._has_room(self.slot_bytes):
            return ABSENT
        self._slots[before * self._vocab + token] = slot = len(self._slots)
        return slot

    def add_logits(self, slot: int) -> int:
        """Returns a row of `logits` for the caller to fill with those that follow the token in `slot`."""
        wanted = self._keeps_logits and slot != ABSENT and slot not in self._logit_rows
        if not (wanted and self._has_room(self._logit_bytes)):
            return ABSENT
        self._logit_rows[slot] = row = len(self.logits) - 1 - len(self._logit_rows)
        return row

    def recall(self, batch: PackedBatch) -> "Recall | None":
        """Returns None if it holds none of the batch's tokens, or has routed some otherwise."""
        if not self._slots:
            return None
        before = batch.trunk.tokens.tolist() if batch.trunk and batch.left_out else []
        path, slots = [self.find(before)] * (len(before) + 1), []
        for token, position in zip(batch.tokens.tolist(), batch.positions.tolist(), strict=True):
            slots.append(self.find((token,), path[position]))
            path[position + 1 :] = slots[-1:]
        if max(slots) == ABSENT:
            return None
        logit_rows = [self._logit_rows.get(slots[row], ABSENT) for row in batch.target_rows.tolist()]
        found = torch.tensor(slots, device="cpu")
        missing = (found == ABSENT).nonzero()[:, 0]
        recall = Recall(self, self.epoch, found.clamp(min=0), missing, found.new_tensor(logit_rows))
        return None if batch.routing is not None and recall.contradicts(batch.routing) else recall

    def _has_room(self, size: int) -> bool:
        used = len(self._slots) * self.slot_bytes + len(self._logit_rows) * self._logit_bytes
        return self.open and used + size <= self._budget


@dataclass(frozen=True)
class Recall:
    """Where the tokens of one packed batch are kept."""

    kept: KeptActivations
    epoch: int
    slots: Tensor  # [T], with any slot at all for those that are missing
    missing: Tensor  # the tokens that are not kept
    logit_rows: Tensor  # [N]: for each target, its row of the kept logits, or ABSENT

    @property
    def whole(self) -> bool:
        return not len(self.missing)

    def read(self, layer: int, name: str) -> Tensor:
        kept = self._present().layers[layer][name]
        rows = buffers.activation(kept, (len(self.slots), kept.shape[1]))
        return torch.index_select(kept, 0, self.slots, out=rows)

    def product(self, layer: int, role: str, x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns `multiply(x)`, which it calls for the missing tokens alone."""
        y = self.read(layer, role)
        return y if self.whole else y.index_copy_(0, self.missing, multiply(x.index_select(0, self.missing)))

    def attention(self, layer: int) -> dict[str, Tensor]:
        """The attention block's result and its log-sum-exp, if they are kept for every token."""
        if not self.whole or "lse" not in self.kept.layers[layer]:
            return {}
        lse = self.read(layer, "lse").T.contiguous()
        return {"attended": self.read(layer, "attended").unflatten(1, (len(lse), -1)), "lse": lse}

    def pairs(self, layer: int, name: str, order: Tensor, top_k: int) -> Tensor:
        """A result for each pair of a token and one of its experts, in this order."""
        by_rank = self._present().layers[layer][name].unflatten(1, (top_k, -1))
        return by_rank[self.slots[order // top_k], order % top_k]

    def chosen(self, layer: int) -> Tensor:
        """[T, top_k]: the experts that the engine chose, or -1."""
        return self.read(layer, "chosen").long().index_fill_(0, self.missing, -1)

    def contradicts(self, routing: Tensor) -> bool:
        """Whether a sampler, such as one with older weights, chose other experts for a token that is kept."""
        layers = [self.chosen(index) for index, layer in enumerate(self.kept.layers) if "chosen" in layer]
        if not layers or (chosen := torch.stack(layers, 1)).shape != routing.shape:
            return False
        return bool(((chosen != routing) & (chosen >= 0) & (routing >= 0)).any())

    def logits(self, rows: Tensor, classes: slice = slice(None)) -> Tensor:
        return self._present().logits[:, classes].index_select(0, rows)

    def _present(self) -> KeptActivations:
        if self.epoch != self.kept.epoch:
            raise RuntimeError("the weights have changed between a forward pass and its backward pass")
        return self.kept


def bytes_per_token(spec: DecoderSpec, dtype: torch.dtype) -> tuple[int, int]:
    """What is kept of any token, and of a sampled one besides."""
    shapes = (shape for index in range(len(spec.layers)) for shape in _shapes(spec, index, dtype).values())
    return sum(_padded(width * kind.itemsize) for width, kind in shapes), _padded(4 * spec.vocab)


def _shapes(spec: DecoderSpec, index: int, dtype: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
    mixer, block = spec.layers[index].mixer, spec.layers[index].feed_forward
    widths = {"qkv": mixer.inputs, "output": spec.hidden}
    if isinstance(block, Experts):
        inner = block.top_k * block.inner
        widths |= {"router": block.count, "experts_gate_up": 2 * inner, "mixture": spec.hidden}
        widths |= {"gate_up": 2 * block.shared_inner, "shared_gate": 1} if block.shared_inner else {}
    else:
        widths |= {"gate_up": 2 * block.inner, "down": spec.hidden}
    shapes = {name: (width, dtype) for name, width in widths.items()}
    if isinstance(block, Experts):
        shapes["chosen"] = (block.top_k, torch.int32)
    if isinstance(mixer, Attention) and not mixer.gated:  # the engine has a gated result only with its gate
        shapes |= {"attended": (mixer.outputs, dtype), "lse": (mixer.heads, torch.float32)}
    return shapes


def _padded(size: int) -> int:
    return size + -size % _CACHE_LINE
