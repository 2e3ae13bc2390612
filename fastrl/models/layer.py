"""A decoder layer on packed tokens, forward and backward, for any family, device and dtype.

Between two products there is one kernel, which reads each value once. The residual stream is float32, and
travels with the last branch not yet added, since the next norm adds it for nothing. The products' inputs
are not saved: the backward kernels make them again, from what they read anyway.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastrl.models.blocks import attention, delta_net, dense, experts
from fastrl.models.blocks.work import Kept, Pass, Work
from fastrl.models.spec import Attention, DeltaNet, Dense, Experts
from fastrl.models.working import LayerSource
from fastrl.ops import buffers
from fastrl.ops.products import without_autocast

BLOCKS: dict[type, ModuleType] = {Attention: attention, DeltaNet: delta_net, Dense: dense, Experts: experts}


def fused_layer(
    x: Tensor, delta: Tensor | None, layer: Any, index: int, run: Pass, recompute: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Takes the residual stream as x + delta, and returns such a pair, and the logits of a router.

    `recompute` keeps only the sum.
    """
    source = LayerSource.of(layer, run.spec, index)
    return _Layer.apply(x, delta, source, run, recompute, *source.parameters.values())


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        delta: Tensor | None,
        source: LayerSource,
        run: Pass,
        recompute: bool,
        *values: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        steps = Steps(source, run, {})
        recalled = run.recall is not None and run.recall.whole  # then running it again costs next to nothing
        result = steps.follow_stream(x, delta) if recalled else steps.forward(x, delta)
        kept = {"stream": steps.kept["stream"]} if recompute or recalled else steps.kept
        ctx.save_for_backward(*kept.values(), *values)  # the parameters, so that a change to one is noticed
        ctx.settings = (source, run, tuple(kept), delta is not None)
        return steps.kept["middle"], result, steps.kept.get("router")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad: Tensor, grad_delta: Tensor, grad_router: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        source, run, names, had_delta = ctx.settings
        steps = Steps(source, run, dict(zip(names, ctx.saved_tensors, strict=False)))
        with without_autocast(grad.device):
            if "middle" not in names:
                steps.forward(steps.kept["stream"], None, finish=False)
            if grad_router is not None:
                steps.kept["grad_router"] = grad_router
            grad, grad_delta = steps.backward(grad.contiguous(), grad_delta.contiguous())
        of_parameters = (steps.grads.get(name) for name in source.parameters)
        return grad, grad_delta if had_delta else None, None, None, None, *of_parameters


class Steps(Work):
    """The two blocks of one layer, and the norms around them."""

    def __init__(self, source: LayerSource, run: Pass, kept: Kept) -> None:
        super().__init__(source, run, kept)
        self.mixer, self.feed_forward = source.layer.mixer, source.layer.feed_forward

    def forward(self, x: Tensor, delta: Tensor | None, finish: bool = True) -> Any:
        """Without `finish`, it stops once `kept` is full, which is usually before the last product."""
        self.kept["stream"], normed = self.add_norm("attention_norm", x, delta)
        delta = self.leave("attention_out_norm", BLOCKS[type(self.mixer)].forward(self, self.mixer, normed))
        self.kept["middle"], normed = self.add_norm("mlp_norm", self.kept["stream"], delta)
        finish = finish or self.weights.mlp_out_norm is not None
        result = BLOCKS[type(self.feed_forward)].forward(self, self.feed_forward, normed, finish)
        return self.leave("mlp_out_norm", result) if finish else None

    def follow_stream(self, x: Tensor, delta: Tensor | None) -> Tensor:
        """What `forward` returns, from the blocks' results that the engine has kept."""
        assert self.run.recall is not None
        read = partial(self.run.recall.read, self.source.index)
        if self.run.trunk and not self.run.batch.trunk:  # this pass is there to record it
            self.run.trunk.forward(self.run.batch, self.source.index, self.mixer, read("qkv"))
        self.kept["stream"] = stream = x if delta is None else x + delta
        self.kept["middle"] = stream + self.leave("attention_out_norm", read("output"))
        if not isinstance(self.feed_forward, Experts):
            return self.leave("mlp_out_norm", read("down"))
        experts.route(self, self.feed_forward, read("router"))
        return self.leave("mlp_out_norm", read("mixture"))

    def backward(self, grad: Tensor, grad_delta: Tensor) -> tuple[Tensor, Tensor]:
        for side, block, stream in (
            ("mlp", self.feed_forward, "middle"),
            ("attention", self.mixer, "stream"),
        ):
            grad_result = self.leave_backward(f"{side}_out_norm", grad_delta)
            grad_normed = BLOCKS[type(block)].backward(self, block, grad_result)
            grad, grad_delta = self.norm_backward(f"{side}_norm", self.kept[stream], grad_normed, grad)
        return grad, grad_delta

    def add_norm(self, role: str, x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
        stream = None if delta is None else buffers.activation(x, x.shape)
        normed = buffers.activation(x, x.shape, self.run.dtype)
        self.kernels.add_norm_forward(x, delta, getattr(self.weights, role), stream, normed, self.spec.eps)
        return x if stream is None else stream, normed

    def norm_backward(
        self, role: str, x: Tensor, grad_normed: Tensor, passing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of x, with `passing` added, in both dtypes. What read the norm learns from it."""
        grad_x = buffers.activation(x, x.shape)
        grad_delta = grad_x if grad_normed.dtype == grad_x.dtype else torch.empty_like(grad_normed)
        normed = grad_normed if self.waiting else None
        outputs = (grad_x, grad_delta, normed, self.gradient_of(role))
        self.kernels.add_norm_backward(
            x, getattr(self.weights, role), grad_normed, passing, *outputs, self.spec.eps
        )
        self.learn_from(grad_normed)
        return grad_x, grad_delta

    def leave(self, norm: str, result: Tensor) -> Tensor:
        """A block's result as the residual stream takes it."""
        if getattr(self.weights, norm) is not None:
            self.kept[norm], result = self.add_norm(norm, result.to(self.wide), None)
        return result if self.spec.residual_scale == 1 else result.mul_(self.spec.residual_scale)

    def leave_backward(self, norm: str, grad: Tensor) -> Tensor:
        grad = grad if self.spec.residual_scale == 1 else grad * self.spec.residual_scale
        if getattr(self.weights, norm) is None:
            return grad
        result = self.kept.pop(norm)
        return self.norm_backward(norm, result, grad, torch.zeros_like(result))[1]
