"""Builds the contenders that every op case has."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrl.bench.calls import Calls
from fastrl.bench.case import Absent, Contender, Outputs, Settings, skip
from fastrl.ops import backends

Forward = Callable[[], Any]


@dataclass(frozen=True)
class Op:
    """A forward function closes over its inputs. `after` is timed with it, but never compiled."""

    settings: Settings
    after: Callable[[Any], Any] = lambda outputs: outputs
    digest: Callable[[Any], Outputs] = dict
    tolerance: float = 1e-3

    def ours(self, forward: Callable[[str], Any], not_compiled: str | None = None) -> list[Contender]:
        """`forward(backend)` on each backend of the device, and torch.compile of the reference."""
        device = self.settings.device

        def on(backend: str) -> Calls:
            if reason := backends.obstacle(backend, device):
                raise Absent(reason)
            return self._calls(functools.partial(forward, backend))

        def compiled() -> Calls:
            torch.compiler.reset()
            return self._calls(torch.compile(lambda: forward("reference"), fullgraph=True, dynamic=False))

        names = {"fastrl": "cpu"} if device == "cpu" else {"fastrl cuda": "cuda", "fastrl triton": "triton"}
        start = skip(not_compiled) if not_compiled else compiled
        return [
            *(Contender(n, "fastrl", functools.partial(on, b), self.tolerance) for n, b in names.items()),
            Contender("torch.compile", "compiled", start, self.tolerance),
        ]

    def peer(self, name: str, load: Callable[[], Forward]) -> Contender:
        """`load` imports the peer and puts the inputs in its layout, which is not timed."""
        return Contender(name, "peer", lambda: self._calls(load()), self.tolerance)

    def gpu_peer(self, name: str, load: Callable[[], Forward]) -> list[Contender]:
        return [self.peer(name, load)] if self.settings.device == "cuda" else []

    def _calls(self, forward: Forward) -> Calls:
        return Calls(lambda: self.after(forward()), self.settings.device, self.digest)


def backward(output: str, upstream: Tensor | None, **inputs: Tensor) -> Callable[[Outputs], Outputs]:
    """An `after` that adds the gradient of one output for each of these inputs."""
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    names = [f"{name} gradient" for name in inputs]

    def after(outputs: Outputs) -> Outputs:
        gradients = torch.autograd.grad(outputs[output], leaves, upstream)
        return {**outputs, **dict(zip(names, gradients, strict=True))}

    return after
