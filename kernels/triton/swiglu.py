"""The gated activation. `fastrl.reference.layers.Gating` says what its settings mean."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch
from fastrl_triton.numerics import clamp, narrow

_BLOCK = 1024


@triton.jit(do_not_specialize=["length"])
def _kernel(
    gate_up, grad_y, grad, y, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SLOPE: tl.constexpr = 1.0, CUBIC: tl.constexpr = 0.0, LIMIT: tl.constexpr = 0.0,
    SHIFT: tl.constexpr = 0.0, INTERLEAVED: tl.constexpr = False,
):  # fmt: skip
    """Given `grad_y`, it goes backward too. Rows run on, so no width leaves lanes idle."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    gates, inside = 2 * at if INTERLEAVED else at + row * WIDTH, row < length
    ups = gates + 1 if INTERLEAVED else gates + WIDTH
    gate, up = tl.load(gate_up + gates, inside).to(tl.float32), tl.load(gate_up + ups, inside).to(tl.float32)
    if LIMIT != 0:
        gate_capped, up_capped = gate > LIMIT, tl.abs(up) > LIMIT
        gate, up = tl.where(gate_capped, LIMIT, gate), clamp(up, -LIMIT, LIMIT)
    up += SHIFT
    bend = CUBIC * gate * gate if CUBIC != 0 else 0.0
    opening = tl.sigmoid(gate * (SLOPE + bend))
    if grad_y is not None:
        passed = opening * tl.load(grad_y + at, inside).to(tl.float32)
        of_gate, of_up = passed * up * (1 + gate * (1 - opening) * (SLOPE + 3 * bend)), passed * gate
        if LIMIT != 0:
            of_gate, of_up = tl.where(gate_capped, 0.0, of_gate), tl.where(up_capped, 0.0, of_up)
        tl.store(grad + gates, narrow(of_gate, grad.dtype.element_ty), inside)
        tl.store(grad + ups, narrow(of_up, grad.dtype.element_ty), inside)
    if y is not None:
        tl.store(y + at, narrow(gate * opening * up, y.dtype.element_ty), inside)


def swiglu_forward(gate_up: Tensor, y: Tensor, *gating: float) -> None:
    launch(_kernel, (cdiv(y.numel(), _BLOCK),), gate_up, None, None, y, *y.shape, _BLOCK, *gating)


def swiglu_backward(gate_up: Tensor, grad_y: Tensor, grad: Tensor, y: Tensor | None, *gating: float) -> None:
    launch(_kernel, (cdiv(grad_y.numel(), _BLOCK),), gate_up, grad_y, grad, y, *grad_y.shape, _BLOCK, *gating)
