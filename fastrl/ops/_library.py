"""Registers kernels as `torch.ops.fastrl.*`, so that torch.compile and other tracers can see through them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fastrl", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)


def define(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Defines an op from the annotations of `run`, and returns the function that calls it.

    `fake` gives outputs of the right shape; `save(ctx, inputs, output)` and `backward` are its autograd.
    """
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastrl, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    eager = run
    if save and backward:
        backward = _first_order_only(name, backward)
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
        eager = _with_autograd(name, run, save, backward)

    def call(*args: Any) -> Any:
        # The dispatcher costs more than a small kernel does, and only tracers need it.
        traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        if traced or type(args[0]) not in _PLAIN:
            return op(*args)
        # Kernels read memory, where a lazily negated view still has the opposite sign.
        return eager(*[x.resolve_neg() if isinstance(x, Tensor) else x for x in args])

    return call


def _first_order_only(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    # torch's once_differentiable lets a second derivative pass as 0 unless the upstream gradient is tracked.
    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the {name} kernel has no second derivative; for create_graph, use backend='reference'"
            )
        return backward(*args)

    return guarded


def _with_autograd(
    name: str, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        save(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def call(*args: Any) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        return function.apply(*args) if tracked else run(*args)

    return call
