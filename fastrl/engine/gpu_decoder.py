"""The decoder's forward pass on a GPU: cuBLAS for the products, and our kernels for all between them."""

from typing import Any

import torch
from torch import Tensor

from fastrl.engine.cache import WINDOW_PAGES, Layout, Sizes
from fastrl.engine.gpu_cache import GpuCache
from fastrl.engine.gpu_step import Results, Shape, StepBuffer
from fastrl.engine.gpu_workspace import Workspace
from fastrl.engine.pages import pages_for
from fastrl.engine.routing import routing_shape
from fastrl.engine.step import page_table
from fastrl.engine.weights import Weights
from fastrl.models.spec import Activation, Attention, DecoderSpec, DeltaNet, Experts
from fastrl.models.working import LayerWeights, Projection, WorkingWeights
from fastrl.ops import backends
from fastrl.reference.paged import PAGE_SIZE


class GpuDecoder:
    """Reads a step from `inputs` and leaves its draws in `results`. No tensor moves, as graphs require."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights | WorkingWeights,
        layout: Layout,
        sizes: Sizes,
        largest: Shape,
        backend: str | None,
    ) -> None:
        self.spec, self.weights, self.layout, self.sizes = spec, weights, layout, sizes
        device, self.width = weights.embedding.device, min(sizes.pages, pages_for(spec.context))
        self.inputs = StepBuffer(largest, sizes, self.width, device)
        self.page_table = page_table(self.inputs.fields["pages"], self.width)
        self.space = Workspace(spec, largest, weights.embedding.dtype, device)
        self.logits = self.space("logits", largest.draws, spec.vocab)
        self.results = Results(largest, routing_shape(spec), device)
        positions = torch.arange(min(PAGE_SIZE * self.width, spec.context), device=device)
        self.rotations: dict[Any, Tensor] = {
            rotation: rotation.table(positions) for rotation in spec.rotations
        }
        self.rotations[None] = torch.empty(len(positions), 0, dtype=torch.float32, device=device)
        self.backends = self._choose(backend)
        self.kernels: dict[str, Any] = {op: backends.kernels(name) for op, name in self.backends.items()}

    def _choose(self, backend: str | None) -> dict[str, str]:
        """Each is checked for the dtype and the heads that it will be given."""
        like, only_triton = self.weights.embedding, "triton" if backend == "cuda" else backend
        chosen = {"sample": backends.choose("sample", backend, self.logits)}
        for layer in dict.fromkeys(self.spec.layers):
            mixer, heads = layer.mixer, None
            ops = ["layer", *["expert_step"] * isinstance(layer.feed_forward, Experts)]
            if isinstance(mixer, Attention):
                heads = (mixer.heads, mixer.kv_heads, mixer.head_size)
                ops += ["append_kv", "paged_attention", "prefill_attention"]
            else:
                ops.append("delta_step")
            for op in ops:
                chosen[op] = backends.choose(
                    op, only_triton if op in backends.TRITON_OPS else backend, like, heads=heads
                )
        return chosen

    def forward(self, memory: Tensor, shape: Shape) -> None:
        spec, weights, rows = self.spec, self.weights, shape.rows
        cache, add_norm = GpuCache(memory, self.layout, self.sizes), self.kernels["layer"].add_norm_forward
        stream, normed, delta = (
            self.space(name, rows, spec.hidden) for name in ("stream", "normed", "delta")
        )

        given = self.inputs.fields["tokens"][:rows]
        tokens = torch.where(given < 0, self.results.tokens[(~given).clamp_(min=0)], given).clamp_(min=0)
        stream.copy_(torch.index_select(weights.embedding, 0, tokens, out=delta))
        if spec.embedding_scale != 1:
            stream *= spec.embedding_scale
        records = iter(self.results.routing[:rows].unbind(1))
        for index, (own, layer) in enumerate(zip(spec.layers, weights.layers, strict=True)):
            mixer, block = own.mixer, own.feed_forward
            add_norm(stream, delta if index else None, layer.attention_norm, stream, normed, spec.eps)
            qkv, mixed = self.space("qkv", rows, mixer.inputs), self.space("mixed", rows, mixer.outputs)
            _project(normed, layer.qkv, qkv)
            if isinstance(mixer, Attention):
                self._attend(mixer, index, cache, shape, qkv, mixed)
            else:
                self._recur(mixer, index, cache, shape, qkv, mixed)
            _project(mixed, layer.output, delta)
            self._finish_branch(delta, layer.attention_out_norm)
            add_norm(stream, delta, layer.mlp_norm, stream, normed, spec.eps)
            if isinstance(block, Experts):
                self._mix_experts(block, layer, normed, next(records), delta)
            else:
                self._dense(block.inner, block.activation, layer, normed, delta)
            self._finish_branch(delta, layer.mlp_out_norm)
        add_norm(stream, delta, weights.final_norm, stream, normed, spec.eps)
        self._draw(normed, shape)

    def _finish_branch(self, delta: Tensor, norm: Tensor | None) -> None:
        if norm is not None:
            zeros = self.space("zeros", *delta.shape)
            self.kernels["layer"].add_norm_forward(zeros, delta, norm, None, delta, self.spec.eps)
        if self.spec.residual_scale != 1:
            delta *= self.spec.residual_scale

    def _attend(
        self, mixer: Attention, index: int, cache: GpuCache, shape: Shape, qkv: Tensor, out: Tensor
    ) -> None:
        step, layer, (keys, values) = (
            self.inputs.fields,
            self.weights.layers[index],
            cache.pages(index, mixer),
        )
        kind = "window_" if self.layout.places[index][0] == WINDOW_PAGES else ""
        names = ("positions", f"{kind}sequences", f"{kind}slots")
        positions, sequences, slots = (step[name][: shape.rows] for name in names)
        qkv, out = (x.unflatten(1, (-1, mixer.head_size)) for x in (qkv, out))
        q, rotation, norms = (
            self.space("inner", *out.shape),
            self.rotations[mixer.rotation],
            (layer.q_norm, layer.k_norm),
        )
        self.kernels["append_kv"].append_kv(
            qkv, rotation, positions, slots, *norms, keys, values, q, self.spec.eps
        )

        first, paged = slice(shape.draws), (keys, values, self.page_table)
        rows = (sequences[first], step["decode_positions"][first], step["shared_pages"][first])
        groups, scoring = (
            step["groups"][: shape.draws // 2],
            (mixer.window, mixer.scale, layer.sinks),
        )
        self.kernels["paged_attention"].paged_attention(q[first], *paged, *rows, groups, out[first], *scoring)
        if shape.tiles:
            tiles = step["tiles"][: shape.tiles]
            self.kernels["prefill_attention"].prefill_attention(
                q, *paged, sequences, positions, tiles, out, *scoring
            )
        if mixer.gated:
            out *= torch.sigmoid(qkv[:, 1 : 2 * mixer.heads : 2], out=q)

    def _recur(
        self, net: DeltaNet, index: int, cache: GpuCache, shape: Shape, qkv: Tensor, out: Tensor
    ) -> None:
        step, layer = self.inputs.fields, self.weights.layers[index]
        weights = (layer.conv, layer.a_log, layer.dt_bias, layer.delta_norm)
        rows = (step["positions"][: shape.rows], step["runs"][: shape.runs])
        convolved = self.space("inner", shape.rows, net.channels)
        self.kernels["delta_step"].delta_step(
            qkv, *weights, *rows, *cache.states(index, net), convolved, out, self.spec.eps
        )

    def _dense(self, inner: int, activation: Activation, layer: LayerWeights, x: Tensor, out: Tensor) -> None:
        gate_up, gated = self.space("gate_up", len(x), 2 * inner), self.space("gated", len(x), inner)
        _project(x, layer.gate_up, gate_up)
        self.kernels["layer"].swiglu_forward(gate_up, gated, *activation.gating)
        _project(gated, layer.down, out)

    def _mix_experts(
        self, block: Experts, layer: LayerWeights, x: Tensor, chosen: Tensor, out: Tensor
    ) -> None:
        kernels, space, (rows, hidden) = self.kernels["expert_step"], self.space, x.shape
        logits, weights = space("router", rows, block.count), space("weights", rows, block.top_k)
        groups, pairs = (space("order", block.count, rows), space("counts", block.count)), rows * block.top_k
        _project(x, layer.router, logits)
        kernels.route_rows(
            logits, self.inputs.fields["positions"][:rows], chosen, weights, *groups, block.renormalized
        )
        gate = None
        if block.shared_inner:
            self._dense(block.shared_inner, block.activation, layer, x, out)
            _project(x, layer.shared_gate, gate := space("shared_gate", rows, 1))

        def product(x: Tensor, experts: Projection, out: Tensor) -> None:
            low = None if experts.a is None else x.new_empty(pairs, experts.a.shape[1])
            if low is not None:
                kernels.expert_product(x, experts.a, None, None, None, *groups, low)
            kernels.expert_product(x, experts.weight, experts.bias, low, experts.b, *groups, out)

        gate_up, gated = space("gate_up", pairs, 2 * block.inner), space("gated", pairs, block.inner)
        results = space("results", rows, block.top_k, hidden)
        product(x, layer.experts_gate_up, gate_up)
        self.kernels["layer"].swiglu_forward(gate_up, gated, *block.activation.gating)
        product(gated, layer.experts_down, results.flatten(0, 1))
        kernels.mix_experts(results, weights, gate, out)

    def _draw(self, normed: Tensor, shape: Shape) -> None:
        spec, step, drawn = self.spec, self.inputs.fields, slice(shape.draws)
        x = normed.index_select(0, step["draw_rows"][drawn]) if shape.tiles else normed
        logits, head = self.logits[drawn], self.weights.head.T
        if x.is_cuda and x.dtype != torch.float32:
            torch.mm(x, head, out_dtype=torch.float32, out=logits)
        else:
            torch.mm(x.float(), head.float(), out=logits)
        if spec.logit_cap:
            logits.mul_(spec.logit_scale / spec.logit_cap).tanh_().mul_(spec.logit_cap)
        elif spec.logit_scale != 1:
            logits *= spec.logit_scale
        sampling = (step[name][drawn] for name in ("settings", "seeds", "counters"))
        self.kernels["sample"].sample(logits, *sampling, self.results.tokens[drawn], self.results.logp[drawn])


def _project(x: Tensor, projection: Projection, out: Tensor) -> None:
    weight, bias = projection.weight.T, projection.bias
    if projection.a is not None and projection.b is not None:
        # The adapter goes first, into the product's float32 sum: added to a rounded result, it would vanish.
        torch.mm(x @ projection.a.T, projection.b.T, out=out).addmm_(x, weight)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(bias, x, weight, out=out)
