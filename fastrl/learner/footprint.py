"""How many bytes each part of a training step takes on one device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastrl.engine.gpu_cache import gpu_layout
from fastrl.engine.gpu_runner import workspace_bytes
from fastrl.engine.routing import routing_shape
from fastrl.models import kept, lora
from fastrl.models.classifier import is_classifier, is_decoder, packable
from fastrl.models.families import describe, why_not_native
from fastrl.models.loading import Model
from fastrl.models.pass_memory import PassMemory
from fastrl.models.spec import DecoderSpec

MIB = 1 << 20
LOGIT_TILES = 384 * MIB  # what the output layer's kernels hold at once on a GPU


class CacheBytes(NamedTuple):
    used: int
    budget: int  # that an engine divides in such a way that they fit


@dataclass(frozen=True)
class Sizes:
    """All that memory depends on in a model. The model may be on the meta device."""

    spec: DecoderSpec | None  # of a native model; the next few sizes are for any other
    layers: int
    hidden: int
    intermediate: int  # that one token passes through, in a mixture of experts
    queries: int  # the width of all heads together
    keys: int
    vocab: int
    context: int
    why_not_native: str | None
    generates: bool
    checkpoints: bool  # whether it has layers that can be run again
    parameters: int  # without any adapter
    trained: int  # of those
    halved: bool  # whether the frozen ones are stored in half precision
    in_bfloat16: bool  # whether all are stored in it, so that products in it round none
    ends: int  # the parameters outside the layers
    adapter: int
    rank: int
    widths: tuple[tuple[str, str, int], ...]  # what LoRA could adapt: its name, key and size for each rank

    @property
    def native(self) -> bool:
        return not self.why_not_native

    @classmethod
    def of(cls, model: Model) -> "Sizes":
        from transformers.modeling_layers import GradientCheckpointingLayer

        config, classifies = model.config.get_text_config(), is_classifier(model)

        def size(*names: str, default: int) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), default)

        vocab, width = model.get_input_embeddings().weight.shape
        hidden, heads = size("hidden_size", default=width), size("num_attention_heads", default=1)
        head_size = size("head_dim", default=hidden // heads)
        intermediate = size("moe_intermediate_size", "intermediate_size", "ffn_dim", default=4 * hidden)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        own = {p: name for name, p in model.named_parameters() if not name.endswith(lora.PARTS)}
        inside = {p for layer in layers for p in layer.parameters()}
        adapters = lora.matrices(model).values()
        decoder = packable(model) if classifies and is_decoder(model) else model
        reason = why_not_native(decoder)
        return cls(
            spec=None if reason else describe(decoder),
            layers=size("num_hidden_layers", default=len(layers)),
            hidden=hidden,
            intermediate=intermediate * size("num_experts_per_tok", default=1),
            queries=heads * head_size,
            keys=size("num_key_value_heads", default=heads) * head_size,
            vocab=1 if classifies else vocab,
            context=size("max_position_embeddings", default=1 << 20),
            why_not_native=reason,
            generates=not classifies,
            checkpoints=bool(layers),
            parameters=sum(p.numel() for p in own),
            trained=sum(p.numel() for p in own if p.requires_grad),
            halved=all(p.itemsize == 2 for p in own),
            in_bfloat16=all(p.dtype == torch.bfloat16 for p in own),
            ends=sum(p.numel() for p in own if p not in inside),
            adapter=sum(matrix.a.numel() + matrix.b.numel() for matrix in adapters),
            rank=max((matrix.rank for matrix in adapters), default=0),
            widths=tuple(
                (name, matrix.key, matrix.shape[0] * sum(matrix.shape[1:]))
                for name, matrix in lora.candidates(model).items()
                if getattr(matrix.module, matrix.key) in inside
            ),
        )


@dataclass(frozen=True)
class Footprint:
    sizes: Sizes
    on_gpu: bool
    dtype: torch.dtype
    engine_dtype: torch.dtype | None  # None if nothing is sampled
    max_batch: int
    reference: bool
    shards: int
    # Another trainer holds its weights, gradients and moments in this dtype.
    foreign_dtype: torch.dtype | None = None

    @property
    def has_working_weights(self) -> bool:
        """Whether the matrices are held as the products read them. In float32 that is no copy."""
        sizes = self.sizes
        whole = self.shards == 1 and (not self.foreign_dtype or self.engine_dtype == self.dtype)
        return whole and sizes.native and sizes.generates and (self.dtype != torch.float32 or not self.on_gpu)

    @property
    def shares(self) -> bool:
        """Whether the engine reads those, or the very weights of a model that is not native."""
        if self.engine_dtype != self.dtype or self.sizes.native:
            return self.engine_dtype == self.dtype and self.has_working_weights
        whole = self.shards == 1 and not self.foreign_dtype
        return whole and (self.dtype == torch.float32 or not self.sizes.trained)

    def kept_bytes_per_token(self) -> tuple[int, int]:
        """Returns what an engine can keep of any token, and of a sampled one besides."""
        s = self.sizes
        if self.on_gpu or not (s.spec and self.shares and s.trained + s.adapter):
            return 0, 0
        return kept.bytes_per_token(s.spec, self.dtype)

    def state(self) -> dict[str, int]:
        """Returns what stays from one step to the next."""
        sizes, narrow = self.sizes, self.dtype.itemsize
        trained, frozen = sizes.trained + sizes.adapter, sizes.parameters - sizes.trained
        reference = (narrow if sizes.native else 4) * trained if self.reference and sizes.trained else 0
        held = 2 if sizes.halved and self.has_working_weights else narrow
        return {
            "weights": (self._stored * trained + (self._stored if self.foreign_dtype else held) * frozen)
            // self.shards,
            "optimiser": 2 * self._stored * trained // self.shards,
            "reference": reference // self.shards,
            # An adapter's B is padded with zeros to the whole of a joined projection.
            "working weights": narrow * (self._narrowed + 2 * sizes.adapter) * self.has_working_weights,
            "engine": self._engine_weights() + self._engine_workspace(),
        }

    def gradients(self) -> int:
        sizes = self.sizes
        lent = sizes.native and self.shards == 1 and not (self.on_gpu or sizes.adapter or self.foreign_dtype)
        size = self._stored * (sizes.trained + sizes.adapter) // self.shards
        return max(0, size - lent * self._engine_weights())

    def pass_weights(self) -> int:
        """Returns the copies of weights that exist during a pass only: gathered, or narrowed as it goes."""
        sizes, narrow = self.sizes, self.dtype.itemsize
        layer, total = (sizes.parameters - sizes.ends) // max(1, sizes.layers), 0
        if self.shards > 1:
            stored, gradient = (4, 4) if sizes.trained else (narrow, 0)
            # The layer at work and the next are whole, with a buffer for each collective under way.
            total += (stored + 2 * gradient) * sizes.ends + (3 * stored + 2 * gradient) * layer
        if not sizes.native:
            return total + (narrow * sizes.trained if narrow < 4 else 0)
        if self.has_working_weights:
            return total
        return total + narrow * (layer + (sizes.ends if sizes.trained and narrow < 4 else 0))

    def activations(self, tokens: int, checkpointing: bool) -> int:
        """Returns the most that one micro-batch holds, if every token of it is an action."""
        s, narrow = self.sizes, self.dtype.itemsize
        if s.spec is None:
            layer = 16 * s.hidden + narrow * (5 * s.hidden + 4 * s.queries + 4 * s.intermediate)
            backward, head = layer // 2, 3 * narrow * s.vocab
        else:
            memory = PassMemory.of_spec(s.spec, self.dtype)
            layer = memory.kept + narrow * s.rank * (7 + 2 * routing_shape(s.spec)[1])
            backward, head = memory.temporary, (16 + narrow) * s.hidden
        tiles = min(LOGIT_TILES, 6 * tokens * s.vocab) if self.on_gpu and s.native else 0
        if not s.trained + s.adapter:
            return tokens * max(layer + backward, head) + tiles
        if checkpointing:
            held, backward = 4 * s.layers * s.hidden, backward + layer
        else:
            held = s.layers * layer
        return tokens * held + max(tokens * backward, tokens * head + tiles)

    def trunk(self, tokens: int) -> int:
        """Returns what is held of a prompt while several micro-batches share it."""
        return tokens * PassMemory.of_spec(self.sizes.spec, self.dtype).shared if self.sizes.spec else 0

    def cache(self, prompts: int, samples: int, prompt_tokens: int, max_tokens: int) -> CacheBytes:
        """Returns what an engine's cache needs to run so many samples of so many prompts at once."""
        s, dtype = self.sizes, self.engine_dtype or self.dtype
        if s.spec is None:  # each sample has its own copy of its prompt
            size = 2 * s.layers * s.keys * dtype.itemsize * samples * (prompt_tokens + max_tokens)
            return CacheBytes(size, size)
        layout = gpu_layout(s.spec, dtype if self.on_gpu else torch.float32)
        held = layout.holding(prompts, samples, prompt_tokens, max_tokens)
        return CacheBytes(layout.total_bytes(held), layout.budget(held))

    @property
    def _stored(self) -> int:
        return (self.foreign_dtype or torch.float32).itemsize

    @property
    def _narrowed(self) -> int:
        """How many parameters are stored wider than the products read them."""
        wide = self.sizes.parameters if self.foreign_dtype else self.sizes.trained
        return wide * (self.dtype.itemsize < self._stored)

    def _engine_weights(self) -> int:
        return (
            self.engine_dtype.itemsize * self.sizes.parameters if self.engine_dtype and not self.shares else 0
        )

    def _engine_workspace(self) -> int:
        if self.engine_dtype is None or not self.on_gpu:
            return 0
        if self.sizes.spec is None:
            return 4 * self.max_batch * self.sizes.vocab
        return workspace_bytes(self.sizes.spec, self.max_batch, self.engine_dtype)
