"""Runs a step on the CPU, in one native call."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl import limits
from fastrl.engine import draws
from fastrl.engine.cache import WINDOW_PAGES, Layout, Sizes
from fastrl.engine.cpu_weights import CPU, allocate, make_places, native_fields, shared_fields
from fastrl.engine.keeping import Keeper
from fastrl.engine.pages import round_up
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Reading
from fastrl.engine.routing import Routing, routing_shape
from fastrl.engine.step import Step, page_table
from fastrl.engine.weights import Place, Role, Shapes, Weights
from fastrl.models.kept import KeptActivations
from fastrl.models.spec import Attention, DecoderSpec, DeltaNet, Experts, Rotation
from fastrl.models.working import WorkingWeights
from fastrl.ops import backends
from fastrl.reference.paged import PAGE_SIZE

_ARRAYS = ("tokens", "positions", "sequences", "draw_rows", "settings", "seeds", "counters")


class CpuRunner:
    max_rows = 1024
    overlaps = False  # the host is the device

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Mapping[str, torch.Size] | WorkingWeights,
        dtype: torch.dtype,
        kept: KeptActivations | None = None,
    ) -> None:
        """It packs weights of the given shapes, or reads a learner's in place and can then fill `kept`."""
        self.cpu: Any = backends.kernels("cpu")
        self.kernels = self.cpu.active  # the layout of the weights belongs to one instruction set
        self.spec, self.routing_shape, self.dtype = spec, routing_shape(spec), dtype
        self.keeper = None if kept is None else Keeper(kept)

        def make(wanted: Shapes) -> dict[Role, Place]:
            places, self.matrix_memory = make_places(wanted, dtype, self.cpu)
            return places

        self.weights = weights if isinstance(weights, WorkingWeights) else Weights(spec, weights, make)
        self.layout = Layout(spec, self._page_bytes, self._state_bytes)
        self.rotations: dict[Rotation, Tensor] = {}
        self.positions = 0  # that the rotations cover
        self.release()

    def _page_bytes(self, mixer: Attention) -> int:
        return 4 * mixer.kv_heads * 2 * PAGE_SIZE * round_up(mixer.head_size, self.kernels.lanes)

    def _state_bytes(self, net: DeltaNet) -> int:
        matrices = net.value_heads * net.key_size * round_up(net.value_size, 2 * self.kernels.lanes)
        return 4 * round_up(matrices + (net.conv_width - 1) * net.channels, 16)

    @staticmethod
    def default_budget() -> int:
        """Only the pages in use are backed by memory."""
        return min(limits.total_memory() // 4, limits.available_memory() // 2, 16 << 30)

    def reserve(self, sizes: Sizes) -> None:
        self.decoder, self.sizes, layout = None, sizes, self.layout
        cache = allocate(self.cpu, layout.total_bytes(sizes) // 4)
        # Each is [pages or states, layers, floats].
        self.pools = [
            part.view(
                sizes[pool], layout.layers[pool], layout.bytes[pool] // 4 // max(1, layout.layers[pool])
            )
            for pool, part in enumerate(layout.split(cache, sizes))
        ]
        self.routing = Routing(sizes.pages, self.routing_shape) if self.routing_shape[0] else None
        self.cache: Any = cache

    def _bind(self, positions: int) -> None:
        """Makes the native decoder, with RoPE for this many positions of a context that may be huge."""
        self.decoder = None
        if self.positions < positions:
            covered = torch.arange(max(2 * positions, 1024), device=CPU)
            self.rotations = {rotation: rotation.table(covered) for rotation in self.spec.rotations}
            self.positions = len(covered)
        layers = [self._layer(index) for index in range(len(self.spec.layers))]
        fields = vars(self.spec) | self._weights(None) | {"layers": layers}
        self.decoder = self.cpu.native.Decoder(fields | {"in_bfloat16": self.dtype == torch.bfloat16})

    def _weights(self, index: int | None) -> dict[str, Any]:
        """Those of a layer, or else of the two ends."""
        if isinstance(self.weights, Weights):
            return native_fields(self.weights.of_layer(index))
        if index is None:
            return shared_fields(
                {end: getattr(self.weights, end) for end in ("embedding", "head", "final_norm")}, {}
            )
        return shared_fields(
            vars(self.weights.layers[index]), self.keeper.kept.layers[index] if self.keeper else {}
        )

    def _layer(self, index: int) -> dict[str, Any]:
        mixer, block = self.spec.layers[index].mixer, self.spec.layers[index].feed_forward
        weights, (pool, place) = self._weights(index), self.layout.places[index]
        memory, own = self.pools[pool][:, place], weights | vars(mixer)
        activation = block.activation.gating._asdict()
        fields = {
            "activation": activation,
            "inner": block.inner,
            "qkv_width": mixer.inputs,
            "mixed_width": mixer.outputs,
        }
        if isinstance(mixer, Attention):
            fields["attention"] = own | {
                "rotation": mixer.rotation and self.rotations[mixer.rotation],
                "cache": memory.unflatten(1, (mixer.kv_heads, 2, -1)),
                "sliding": pool == WINDOW_PAGES,
            }
        else:
            fields["delta_net"] = own | {"states": memory}
        if isinstance(block, Experts):
            fields |= {"experts": weights | vars(block), "inner": block.shared_inner}
        return weights | fields

    def forget(self) -> None:
        """The weights have changed."""
        self.decoder = None  # it has its own copy of a learner's convolutions
        if self.keeper:
            self.keeper.clear()

    def release(self) -> None:
        self.cache = self.decoder = self.routing = None
        self.pools = []
        self.logits: Tensor | None = None

    def run(self, plan: Plan) -> Reading:
        step, samples = Step.of(plan, self.sizes), plan.draws
        if self.decoder is None or self.positions < step.width * PAGE_SIZE:
            self._bind(step.width * PAGE_SIZE)
        for pool, copies in zip(
            self.pools, (plan.copies, plan.window_copies, plan.state_copies), strict=True
        ):
            for source, copy in copies:
                pool[copy] = pool[source]
        inputs = self._inputs(step)
        logits, tokens = self._logits(len(samples)), torch.empty(len(samples), dtype=torch.int64, device=CPU)
        logp = torch.empty_like(tokens, dtype=torch.float32)
        with self.keeper.step(plan, step, logits) if self.keeper else contextlib.nullcontext() as slots:
            native = self.cpu.native.Step(inputs | {"slots": slots})
            self.kernels.decode(self.cpu.threads(), self.decoder, native, logits, tokens, logp)
        if self.routing:
            self.routing.record(plan, step, inputs["routing"].numpy())
        tops = draws.by_draw(draws.refine(logits, samples, step.counters, tokens, logp), len(samples))
        return lambda: zip(samples, tokens.tolist(), logp.tolist(), tops, strict=True)

    def _inputs(self, step: Step) -> dict[str, Tensor]:
        inputs = {name: torch.from_numpy(getattr(step, name)) for name in _ARRAYS}
        inputs["page_table"] = page_table(torch.from_numpy(step.pages), step.width)
        if step.window_offset:
            inputs["window_table"] = inputs["page_table"][step.window_offset :]
        if step.runs is not None:
            inputs["runs"] = torch.from_numpy(step.runs)
        if self.routing:
            inputs["routing"] = torch.empty(
                len(step.tokens), *self.routing_shape, dtype=torch.int32, device=CPU
            )
        return inputs

    def _logits(self, rows: int) -> Tensor:
        """Kept between steps, since fresh pages are slow. The padding spreads rows over the cache's sets."""
        vocab = self.spec.vocab
        if self.logits is None or len(self.logits) < rows:
            self.logits = allocate(self.cpu, rows, round_up(vocab, 32) + 16)
        return self.logits[:rows, :vocab]
