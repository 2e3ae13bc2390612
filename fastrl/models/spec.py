"""A decoder described as data. The reference, the engine's runners and the training pass are driven by it.

Weights are found by role. A projection's role names linear modules that read the same input, and whose
outputs stand side by side in that order. A tensor's role names one parameter. Both are relative to the layer.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fastrl.reference.layers import Gating

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass(frozen=True)
class Rotation:
    """RoPE on the first `width` dimensions of a head, in which i is paired with i + width / 2."""

    frequencies: tuple[float, ...]
    scale: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, positions: Tensor) -> Tensor:
        """[positions, width]: the cosines, then the sines."""
        angles = positions[:, None].float() * self._frequencies.to(
            positions.device, non_blocking=positions.is_cuda
        )
        return torch.cat([angles.cos(), angles.sin()], 1) * self.scale

    @functools.cached_property
    def _frequencies(self) -> Tensor:
        return torch.tensor(self.frequencies, dtype=torch.float32, device="cpu")


@dataclass(frozen=True, kw_only=True)
class Block:
    """Two blocks are equal when they compute the same, wherever their weights are."""

    projections: Mapping[str, tuple[str, ...]] = field(compare=False)
    tensors: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Attention(Block):
    """Projections: `qkv` and `output`. Tensors, each optional: `q_norm` with `k_norm`, and `sinks`.

    A head's sink adds exp(sink) to the denominator of its softmax.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rotation: Rotation | None
    window: int = 0  # how far back a token sees, itself included; 0 is all the way
    gated: bool = False  # in `qkv` a gate follows each query head, and its sigmoid scales that head's result

    @property
    def outputs(self) -> int:
        return self.heads * self.head_size

    @property
    def inputs(self) -> int:
        return (1 + self.gated) * self.outputs + 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class DeltaNet(Block):
    """A gated delta net. Projections: `qkv`, which gives q, k, v, z, b and a, and `output`.

    Tensors: `conv` [channels of q, k and v, 1, conv_width], `a_log`, `dt_bias` and `delta_norm`.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Of the parts of `qkv`: what is convolved, z, b and a."""
        return self.channels, self.value_heads * self.value_size, self.value_heads, self.value_heads

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_size

    @property
    def inputs(self) -> int:
        return sum(self.widths)


@dataclass(frozen=True)
class Activation:
    """How a gate g and its partner u combine: silu(g) u, gelu_tanh(g) u, or clamped, which is
    g sigmoid(alpha g) (u + 1) with g at most `limit` and u within that of 0."""

    kind: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0
    interleaved: bool = False  # gates and partners alternate; otherwise all gates come first

    @property
    def gating(self) -> Gating:
        if self.kind == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 x)
            slope = math.sqrt(8 / math.pi)
            return Gating(slope, 0.044715 * slope, interleaved=self.interleaved)
        if self.kind == "clamped":
            return Gating(self.alpha, limit=self.limit, shift=1.0, interleaved=self.interleaved)
        return Gating(interleaved=self.interleaved)


@dataclass(frozen=True)
class Dense(Block):
    """Projections: `gate_up` and `down`."""

    inner: int
    activation: Activation


@dataclass(frozen=True)
class Experts(Block):
    """Projection: `router`. Tensors: `experts_gate_up` [count, 2 inner, hidden] and `experts_down`
    [count, hidden, inner], each with an optional `_bias`.

    A shared expert has the projections `gate_up`, `down` and `shared_gate`, whose sigmoid scales it.
    """

    count: int
    top_k: int
    inner: int
    activation: Activation
    renormalized: bool = True  # the softmax is over the chosen experts; otherwise it is over all
    shared_inner: int = 0
    transposed: bool = False  # the parameters hold each expert's matrices as [inputs, outputs]


@dataclass(frozen=True)
class LayerSpec:
    """`attention_norm` and `mlp_norm` stand before the two blocks. The optional `attention_out_norm` and
    `mlp_out_norm` stand after them, before the residual stream takes the result."""

    mixer: Attention | DeltaNet
    feed_forward: Dense | Experts
    norms: Mapping[str, str] = field(compare=False)

    @functools.cached_property
    def projections(self) -> dict[str, tuple[str, ...]]:
        return {**self.mixer.projections, **self.feed_forward.projections}

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        return {**self.norms, **self.mixer.tensors, **self.feed_forward.tensors}


@dataclass(frozen=True)
class DecoderSpec:
    vocab: int
    hidden: int
    eps: float
    context: int
    tied: bool
    layers: tuple[LayerSpec, ...]
    norm_offset: float = 0.0  # norms multiply by this plus their weight, all but `delta_norm`
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's result
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits are cap * tanh(logits / cap), after their scale

    @property
    def rotations(self) -> set[Rotation]:
        mixers = (layer.mixer for layer in self.layers)
        return {mixer.rotation for mixer in mixers if isinstance(mixer, Attention) and mixer.rotation}

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, Experts) for layer in self.layers)

    @property
    def convolutions(self) -> set[str]:
        """The full names of the delta nets' convolutions."""
        return {name for index in range(len(self.layers)) for name in self.names(index).get("conv", ())}

    def names(self, index: int) -> dict[str, tuple[str, ...]]:
        """The full names of a layer's parameters by role. A projection's `_bias` names may not exist."""
        layer, prefix = self.layers[index], f"model.layers.{index}"
        names: dict[str, tuple[str, ...]] = {
            role: (f"{prefix}.{name}",) for role, name in layer.tensors.items()
        }
        for role, paths in layer.projections.items():
            names[role] = tuple(f"{prefix}.{path}.weight" for path in paths)
            names[f"{role}_bias"] = tuple(f"{prefix}.{path}.bias" for path in paths)
        return names

    def canonical(self, role: str, tensor: Tensor, index: int = 0) -> Tensor:
        """A parameter as kernels read it: a norm as its whole factor, in at least float32, the convolution
        as [channels, width], and experts as [count, outputs, inputs], which may be a transposed view."""
        if role.endswith("norm") and role != "delta_norm" and self.norm_offset:
            return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) + self.norm_offset
        if role == "conv":
            return tensor.flatten(1)
        block = self.layers[index].feed_forward
        if role in ("experts_gate_up", "experts_down") and isinstance(block, Experts) and block.transposed:
            return tensor.mT
        return tensor
