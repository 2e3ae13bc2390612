"""A gated MLP."""

from torch import Tensor

from fastrl.models.blocks.work import Work
from fastrl.models.spec import Activation, Dense
from fastrl.ops import buffers


def forward(work: Work, block: Dense, normed: Tensor, finish: bool) -> Tensor | None:
    work.kept["gate_up"] = gate_up = work.project("gate_up", normed)
    return work.project("down", activate(work, block.activation, gate_up)) if finish else None


def backward(work: Work, block: Dense, grad: Tensor) -> Tensor:
    gate_up = work.kept.pop("gate_up")
    inner = work.project_backward("down", grad)  # its gradient at first, and then itself
    grad_gate_up, again = buffers.activation(gate_up, gate_up.shape), inner if work.waiting else None
    work.kernels.swiglu_backward(gate_up, inner, grad_gate_up, again, *block.activation.gating)
    work.learn_from(inner)
    del gate_up, inner, again
    return work.project_backward("gate_up", grad_gate_up)


def activate(work: Work, activation: Activation, gate_up: Tensor) -> Tensor:
    inner = buffers.activation(gate_up, (len(gate_up), gate_up.shape[1] // 2))
    work.kernels.swiglu_forward(gate_up, inner, *activation.gating)
    return inner
