"""The GPU engine's cache kernels at one decode step. The CPU engine has them inside a larger kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.bench import limits
from fastrl.bench.calls import Calls
from fastrl.bench.case import Absent, Case, Contender, Outputs, Settings, skip
from fastrl.ops import backends
from fastrl.reference import paged
from fastrl.reference.paged import PAGE_SIZE

GROUP = 8
NOT_COMPILED = "the reference reads tensors back to the host"
GRAPHED = "fastrl is timed as the engine runs it, in a CUDA graph."


def _shape(settings: Settings) -> tuple[int, int, int, int]:
    """Layers, heads, KV heads and head size: those of Qwen3-0.6B."""
    return (1, 2, 1, 16) if settings.smoke else (28, 16, 8, 128)


def _noise(settings: Settings, *shape: int) -> Tensor:
    return torch.randn(shape, device=settings.device, dtype=torch.bfloat16)


def _gpu_only(make: Callable[..., Case]) -> Callable[..., Case]:
    """A smoke run on a CPU goes ahead, for Triton's interpreter."""

    def build(settings: Settings, **sizes: int) -> Case:
        if settings.device == "cuda" or settings.smoke:
            return make(settings, **sizes)
        return Case(make.__name__, [Contender("fastrl", "fastrl", skip("this kernel exists only on a GPU"))])

    return build


def _graphed(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    step()  # compiles, which a capture may not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


def _contenders(
    settings: Settings, load: Callable[[Any], Callable[[], Outputs]], peer: str, size: int
) -> list[Contender]:
    """`load(kernels)` prepares one layer's work, and `load(None)` the peer's. It moves `size` bytes."""
    layers, device = _shape(settings)[0], settings.device

    def start(backend: str | None) -> Calls:
        if backend and (reason := backends.obstacle(backend, device)):
            raise Absent(reason)
        layer = load(backends.kernels(backend) if backend else None)

        def step() -> Outputs:
            for _ in range(layers - 1):
                layer()
            return layer()

        return Calls(_graphed(step) if backend and device == "cuda" else step, device)

    return [
        *(Contender(f"fastrl {b}", "fastrl", functools.partial(start, b), 2e-2) for b in ("cuda", "triton")),
        Contender("torch.compile", "compiled", skip(NOT_COMPILED)),
        Contender(peer, "peer", functools.partial(start, None), 2e-2),
        *limits.bandwidth(settings, layers * size),
    ]


@_gpu_only
def append_kv(settings: Settings, batch: int) -> Case:
    layers, heads, kv_heads, size = _shape(settings)
    qkv, rotation = _noise(settings, batch, heads + 2 * kv_heads, size), _noise(settings, batch, size).float()
    norms = [_noise(settings, size).float() for _ in "qk"]
    positions = torch.arange(batch, dtype=torch.int32, device=settings.device)
    slots = positions * PAGE_SIZE + positions % PAGE_SIZE

    def load(kernels: Any) -> Callable[[], Outputs]:
        keys, values = qkv.new_zeros(2, batch, kv_heads, PAGE_SIZE, size)
        q = qkv.new_zeros(batch, heads, size)

        def layer() -> Outputs:
            (kernels or paged).append_kv(qkv, rotation, positions, slots, *norms, keys, values, q, 1e-6)
            return {"q": q, "keys": keys, "values": values}

        return layer

    return Case(
        f"append_kv, {layers} layers of {batch} rows, {heads} + 2 x {kv_heads} heads of {size}, bfloat16",
        _contenders(settings, load, "eager PyTorch", 2 * qkv.nbytes),
        notes=[GRAPHED],
    )


@_gpu_only
def paged_attention(settings: Settings, batch: int, length: int) -> Case:
    """The samples of a group share `length` tokens of prompt, and each has as many of its own."""
    layers, heads, kv_heads, size = _shape(settings)
    pages, group = -(-length // PAGE_SIZE), min(GROUP, batch)
    prompts, context = batch // group, 2 * pages * PAGE_SIZE
    order = torch.randperm((prompts + batch) * pages, device=settings.device).int().view(-1, pages)
    table = torch.cat([order[:prompts].repeat_interleave(group, 0), order[prompts:]], 1)
    cache = _noise(settings, 2, order.numel(), kv_heads, PAGE_SIZE, size)
    q = _noise(settings, batch, heads, size)
    sequences = torch.arange(batch, dtype=torch.int32, device=settings.device)
    groups = torch.stack([sequences[::group], sequences.new_full((prompts,), group)], 1)
    rows = (sequences, torch.full_like(sequences, context - 1), torch.full_like(sequences, pages), groups)

    def load(kernels: Any) -> Callable[[], Outputs]:
        if kernels is None:
            k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in cache)
            attend = functional.scaled_dot_product_attention
            return lambda: {"out": attend(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]}
        out = torch.zeros_like(q)

        def layer() -> Outputs:
            kernels.paged_attention(q, *cache, table, *rows, out, 0)
            return {"out": out}

        return layer

    return Case(
        f"paged_attention, {layers} layers of {prompts} x {group} rows over {context} tokens, half of them "
        f"shared, {heads} heads of {size} on {kv_heads}, bfloat16",
        _contenders(settings, load, "SDPA on a dense cache", cache.nbytes),
        notes=[GRAPHED],
    )
