"""Every activation of the largest step, allocated once, so that a graph needs almost no memory itself."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from fastrl.engine.gpu_step import Shape
from fastrl.models.spec import Attention, DecoderSpec, Experts, LayerSpec


def _widths(layer: LayerSpec, hidden: int) -> dict[str, int]:
    """Of a row, in the products' dtype."""
    mixer, block = layer.mixer, layer.feed_forward
    widths = {"normed": hidden, "delta": hidden, "qkv": mixer.inputs, "mixed": mixer.outputs}
    widths["inner"] = mixer.outputs if isinstance(mixer, Attention) else mixer.channels
    inner = block.inner
    if isinstance(block, Experts):
        widths |= {"router": block.count, "shared_gate": 1, "results": block.top_k * hidden}
        inner = max(block.shared_inner, block.top_k * block.inner)
    return widths | {"gate_up": 2 * inner, "gated": inner}


class Workspace:
    def __init__(self, spec: DecoderSpec, largest: Shape, dtype: torch.dtype, device: torch.device) -> None:
        kinds = defaultdict(list)
        for layer in spec.layers:
            for name, width in _widths(layer, spec.hidden).items():
                kinds[name].append((largest.rows * width, dtype))
            if "mlp_out_norm" in layer.norms:
                kinds["zeros"].append((largest.rows * spec.hidden, torch.float32))
            if isinstance(block := layer.feed_forward, Experts):
                kinds["weights"].append((largest.rows * block.top_k, torch.float32))
                kinds["order"].append((largest.rows * block.count, torch.int32))
                kinds["counts"].append((block.count, torch.int32))
        kinds["stream"] = [(largest.rows * spec.hidden, torch.float32)]
        # Logits rounded to half precision would set the sampler's log-probs apart from the learner's.
        kinds["logits"] = [(largest.draws * spec.vocab, torch.float32)]
        self._memory = {
            name: torch.zeros(max(size for size, _ in uses), dtype=uses[0][1], device=device)
            for name, uses in kinds.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._memory.values())

    def __call__(self, name: str, *shape: int) -> Tensor:
        return self._memory[name][: math.prod(shape)].view(shape)
