"""Runs a step on a GPU: cuBLAS for the products, our kernels for the cache, attention and sampling."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.engine.gpu_step import GpuStep, bucket
from fastrl.engine.graphs import Graphs
from fastrl.engine.scheduler import Plan
from fastrl.engine.weights import DenseStack, Weights
from fastrl.models.architecture import Architecture
from fastrl.ops import backends
from fastrl.reference import paged
from fastrl.reference.layers import swiglu


class GpuRunner:
    max_rows = 8192

    def __init__(
        self,
        architecture: Architecture,
        shapes: Mapping[str, torch.Size],
        dtype: torch.dtype,
        device: torch.device,
        backend: str | None = None,
    ) -> None:
        self.architecture, self.dtype, self.device = architecture, dtype, device
        self.weights = Weights(
            architecture,
            shapes,
            lambda key, shape: DenseStack(
                shape, torch.float32 if key in ("q_norm", "k_norm") else dtype, device
            ),
        )
        self.page_shape = (architecture.kv_heads, paged.PAGE_SIZE, architecture.head_size)
        self.page_bytes = 2 * len(architecture.windows) * torch.Size(self.page_shape).numel() * dtype.itemsize
        self.rotation = architecture.rotation(torch.arange(architecture.context, device=device))

        # A backend is chosen, and checked, for the dtype that it will be given.
        activations = self.rotation.new_empty(0, dtype=dtype)
        inputs = {"append_kv": activations, "paged_attention": activations, "sample": self.rotation}
        chosen = {op: backends.choose(op, backend, like) for op, like in inputs.items()}
        self.kernels: dict[str, Any] = {
            op: getattr(backends.kernels(name), op) for op, name in chosen.items()
        }
        # The reference reads tensors back to the host, which a graph cannot hold.
        capturable = device.type == "cuda" and "reference" not in chosen.values()
        self.graphs = Graphs(device) if capturable else None
        self.release()

    def default_budget(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] // 2

    def reserve(self, pages: int) -> None:
        shape = (len(self.architecture.windows), 2, pages, *self.page_shape)
        self.cache: Any = (
            self.graphs.allocate_cache(shape, self.dtype)
            if self.graphs
            else torch.empty(shape, dtype=self.dtype, device=self.device)
        )

    def release(self) -> None:
        self.cache = None

    def run(self, plan: Plan) -> tuple[list[int], list[float]]:
        if plan.copies:
            sources, copies = torch.tensor(plan.copies, device=self.device).T
            self.cache[:, :, copies] = self.cache[:, :, sources]
        draws = len(plan.draws)
        decoding = plan.rows == len(plan.spans) == draws
        step = GpuStep.of(plan, padded_rows=bucket(draws) if decoding else 0)
        with torch.autocast(self.device.type, enabled=False):
            if decoding and self.graphs:
                tokens, logp = self.graphs.run(self._forward, step)
            else:
                tokens, logp = self._forward(step.to(self.device))
        return tokens[:draws].tolist(), logp[:draws].tolist()

    def _forward(self, step: GpuStep) -> tuple[Tensor, Tensor]:
        shape, stacks = self.architecture, self.weights.stacks

        def weight(key: str, layer: int = 0) -> Any:
            return stacks[key].read(layer) if key in stacks else None

        def norm(x: Tensor, key: str, layer: int = 0) -> Tensor:
            return functional.rms_norm(x, x.shape[1:], weight(key, layer), shape.eps)

        def project(x: Tensor, key: str, layer: int) -> Tensor:
            return functional.linear(x, weight(key, layer), weight(f"{key}_bias", layer))

        def add_projection(total: Tensor, x: Tensor, key: str, layer: int) -> None:
            total.addmm_(x, weight(key, layer).T)
            if f"{key}_bias" in stacks:
                total += weight(f"{key}_bias", layer)

        x = functional.embedding(step.tokens, weight("embedding"))
        q = x.new_empty(len(x), shape.heads, shape.head_size)
        attended = torch.empty_like(q)
        rows = (step.page_table, step.sequences, step.positions, step.shared_pages, step.groups)
        for layer, window in enumerate(shape.windows):
            keys, values = self.cache[layer]
            qkv = project(norm(x, "attention_norm", layer), "qkv", layer).unflatten(1, (-1, shape.head_size))
            norms = (weight("q_norm", layer), weight("k_norm", layer))
            self.kernels["append_kv"](
                qkv, self.rotation, step.positions, step.slots, *norms, keys, values, q, shape.eps
            )
            self.kernels["paged_attention"](q, keys, values, *rows, attended, window)
            add_projection(x, attended.flatten(1), "output", layer)
            add_projection(x, swiglu(project(norm(x, "mlp_norm", layer), "gate_up", layer)), "down", layer)

        x, head = norm(x[step.draw_rows], "final_norm"), weight("head").T
        # Logits rounded to half precision would set the sampler's log-probs apart from the learner's.
        widen = x.is_cuda and x.dtype != torch.float32
        logits = torch.mm(x, head, out_dtype=torch.float32) if widen else x @ head
        tokens = x.new_empty(len(x), dtype=torch.int64)
        logp = torch.empty_like(tokens, dtype=torch.float32)
        self.kernels["sample"](logits, step.settings, step.seeds, step.counters, tokens, logp)
        return tokens, logp
