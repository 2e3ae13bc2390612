"""`portable_layer` for float32 on the CPU, forward and backward in native kernels.

Residuals are added inside the products, and what is cheap to compute again is not saved: the norms, SwiGLU,
and the queries, keys and values, which are a sixth of the memory for a twentieth of the work.
"""

from typing import Any

import torch
from torch import Tensor

from fastrl.models.architecture import NORMS, PROJECTIONS, Architecture
from fastrl.models.layer import Tree
from fastrl.models.lora import A, B, effective_parameters
from fastrl.ops import backends


def cpu_layer(x: Tensor, layer: Any, shape: Architecture, tree: Tree, window: int) -> Tensor:
    parameters = effective_parameters(layer)
    return _Layer.apply(x, shape, tree, window, tuple(parameters), *parameters.values())


def frugal_cpu_layer(*args: Any) -> Tensor:
    """For checkpointing. What earlier layers dropped leaves holes in the heap that malloc does not refill."""
    backends.kernels("cpu").native.return_freed_memory()
    return cpu_layer(*args)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shape: Architecture,
        tree: Tree,
        window: int,
        names: tuple[str, ...],
        *values: Tensor,
    ) -> Tensor:
        run = _Steps(shape, dict(zip(names, values, strict=True)))
        # What lasts is allocated first, or the temporaries would leave holes between it in the heap.
        middle, gate_up, y = (
            x.new_empty(len(x), sum(run.widths(name))) for name in ("output", "gate_up", "down")
        )
        attended, lse = x.new_empty(len(x), shape.heads, shape.head_size), x.new_empty(shape.heads, len(x))

        (q, k, v), _ = run.attention_inputs(run.norm("attention_norm", x), tree.rotation)
        run.kernels.tree_attention_forward(q, k, v, tree.positions, tree.subtree_end, attended, lse, window)
        run.project("output", attended.flatten(1), middle, residual=x)
        run.project("gate_up", run.norm("mlp_norm", middle), gate_up)
        run.project("down", run.swiglu(gate_up), y, residual=middle)

        ctx.save_for_backward(x, attended, lse, middle, gate_up, *values)
        ctx.settings = (shape, tree, window, names)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, attended, lse, middle, gate_up, *values = ctx.saved_tensors
        shape, tree, window, names = ctx.settings
        run = _Steps(shape, dict(zip(names, values, strict=True)))
        grad = grad.contiguous()

        grad_gate_up = torch.empty_like(gate_up)
        run.kernels.swiglu_backward(
            gate_up, run.project_backward("down", run.swiglu(gate_up), grad), grad_gate_up
        )
        grad_normed = run.project_backward("gate_up", run.norm("mlp_norm", middle), grad_gate_up)
        grad = run.norm_backward("mlp_norm", middle, grad_normed, residual=grad)

        grad_attended = run.project_backward("output", attended.flatten(1), grad).view_as(attended)
        normed, grad_qkv = run.norm("attention_norm", x), x.new_empty(len(x), sum(run.widths("qkv")))
        (ready, raw), grad_heads = run.attention_inputs(normed, tree.rotation), run.heads(grad_qkv)
        run.kernels.tree_attention_backward(
            *ready, tree.positions, tree.subtree_end, attended, lse, grad_attended, *grad_heads, window
        )
        for norm, before, part in zip(("q_norm", "k_norm"), raw, grad_heads, strict=False):
            run.kernels.rope(part, tree.rotation, part, True)
            if run.has(norm):
                part.copy_(run.norm_backward(norm, before, part))
        grad_normed = run.project_backward("qkv", normed, grad_qkv)
        grad = run.norm_backward("attention_norm", x, grad_normed, residual=grad)
        return grad, None, None, None, None, *(run.grads.get(name) for name in names)


class _Steps:
    """The steps of one layer. The backward ones return their input's gradient, and note the parameters'."""

    def __init__(self, shape: Architecture, parameters: dict[str, Tensor]) -> None:
        self.kernels: Any = backends.kernels("cpu")
        self.shape, self.parameters = shape, parameters
        self.grads: dict[str, Tensor] = {}

    def has(self, norm: str) -> bool:
        return f"{NORMS[norm]}.weight" in self.parameters

    def heads(self, qkv: Tensor) -> list[Tensor]:
        counts = [self.shape.heads, self.shape.kv_heads, self.shape.kv_heads]
        return list(qkv.unflatten(1, (-1, self.shape.head_size)).split(counts, 1))

    def attention_inputs(self, normed: Tensor, rotation: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Queries, keys and values; and the same as the QK norm, if there is one, received them."""
        qkv = normed.new_empty(len(normed), sum(self.widths("qkv")))
        self.project("qkv", normed, qkv)
        q, k, v = raw = self.heads(qkv)
        if self.has("q_norm"):
            q, k = self.norm("q_norm", q), self.norm("k_norm", k)
        for part in (q, k):
            self.kernels.rope(part, rotation, part, False)
        return [q, k, v], raw

    def swiglu(self, gate_up: Tensor) -> Tensor:
        y = gate_up.new_empty(len(gate_up), self.shape.intermediate)
        self.kernels.swiglu_forward(gate_up, y)
        return y

    def norm(self, name: str, x: Tensor) -> Tensor:
        y, weight = x.new_empty(x.shape), self.parameters[f"{NORMS[name]}.weight"].float().contiguous()
        self.kernels.rms_norm_forward(x.flatten(0, -2), weight, y.flatten(0, -2), self.shape.eps)
        return y

    def norm_backward(self, name: str, x: Tensor, grad: Tensor, residual: Tensor | None = None) -> Tensor:
        key, grad_x = f"{NORMS[name]}.weight", x.new_empty(x.shape)
        self.grads[key] = x.new_empty(x.shape[-1])
        inputs = (x.flatten(0, -2), self.parameters[key].float().contiguous(), grad.flatten(0, -2), residual)
        self.kernels.rms_norm_backward(*inputs, grad_x.flatten(0, -2), self.grads[key], self.shape.eps)
        return grad_x

    def widths(self, name: str) -> list[int]:
        return [len(self.parameters[f"{path}.weight"]) for path in PROJECTIONS[name]]

    def project(self, name: str, x: Tensor, y: Tensor, residual: Tensor | None = None) -> None:
        for path, part in zip(PROJECTIONS[name], y.split(self.widths(name), 1), strict=True):
            self.kernels.matmul(x, self.parameters[f"{path}.weight"].T, residual, part)
            if (bias := self.parameters.get(f"{path}.bias")) is not None:
                part += bias
            if (a := self.parameters.get(f"{path}.{A}")) is not None:
                self.kernels.matmul(self.product(x, a.T), self.parameters[f"{path}.{B}"].T, part, part)

    def project_backward(self, name: str, x: Tensor, grad: Tensor) -> Tensor:
        grad_x, so_far = torch.empty_like(x), None
        for path, part in zip(PROJECTIONS[name], grad.split(self.widths(name), 1), strict=True):
            weight = self.parameters[f"{path}.weight"]
            self.kernels.matmul(part, weight, so_far, grad_x)
            so_far = grad_x
            if weight.requires_grad:
                self.grads[f"{path}.weight"] = self.product(part.T, x)
            if f"{path}.bias" in self.parameters:
                self.grads[f"{path}.bias"] = part.sum(0)
            if (a := self.parameters.get(f"{path}.{A}")) is not None:
                grad_low = self.product(part, self.parameters[f"{path}.{B}"])
                self.kernels.matmul(grad_low, a, grad_x, grad_x)
                self.grads[f"{path}.{A}"] = self.product(grad_low.T, x)
                self.grads[f"{path}.{B}"] = self.product(part.T, self.product(x, a.T))
        return grad_x

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        result = a.new_empty(len(a), b.shape[1])
        self.kernels.matmul(a, b, None, result)
        return result
