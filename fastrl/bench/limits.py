"""The machine's limits as contenders: how long a case's bytes or products take at the best measured rate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastrl.bench.calls import Calls
from fastrl.bench.case import Absent, Contender, Outputs, Settings


@dataclass
class Probe:
    """Times a piece of the work, and scales that to the whole."""

    calls: Calls
    pieces: float

    def warm_up(self) -> Outputs:
        self.calls.function()
        return {}

    def turn(self) -> float:
        return min(self.calls.turn() for _ in range(2)) * self.pieces

    def finish(self) -> None:
        return None


def bandwidth(settings: Settings, size: float) -> list[Contender]:
    """Moving `size` bytes. A buffer of that size sits in the same level of cache as the case's data."""
    elements = max(2, int(min(size, 2**20 if settings.smoke else 2**29)) // 8 * 2)
    buffer = functools.cache(lambda: torch.ones(elements, device=settings.device))

    def probe(name: str, move: Callable[[torch.Tensor], Any]) -> Contender:
        def start() -> Probe:
            return Probe(Calls(functools.partial(move, buffer()), settings.device), size / (4 * elements))

        return Contender(name, "limit", start, bytes=size)

    if settings.device == "cuda":
        return [probe("copy", lambda x: x[: elements // 2].copy_(x[elements // 2 :]))]
    return [probe("read by torch.sum", torch.sum), probe("read by torch.dot", lambda x: x.dot(x))]


def gemm(settings: Settings, flops: float, dtype: torch.dtype = torch.float32) -> list[Contender]:
    """`flops` of matrix products, at the rate of a large square one."""
    side = 64 if settings.smoke else 8192 if settings.device == "cuda" else 1536

    def probe(name: str, prepare: Callable[[torch.Tensor, torch.Tensor], Callable[[], Any]]) -> Contender:
        def start() -> Probe:
            a, b = torch.randn(2, side, side, device=settings.device, dtype=dtype)
            return Probe(Calls(prepare(a, b), settings.device), flops / (2 * side**3))

        return Contender(name, "limit", start, flops=flops)

    plain = probe("GEMM by torch.mm", lambda a, b: functools.partial(torch.mm, a, b, out=torch.empty_like(a)))
    return [plain] if settings.device == "cuda" else [plain, probe("GEMM by oneDNN", _onednn)]


def _onednn(a: torch.Tensor, b: torch.Tensor) -> Callable[[], Any]:
    if not torch.backends.mkldnn.is_available():
        raise Absent("this torch has no oneDNN")
    packed = torch.ops.mkldnn._reorder_linear_weight(b, len(a))
    return lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")
