"""The clipped value loss, its gradient and its metrics in one pass over a row."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import launch
from fastrl_triton.numerics import clamp, load_flags


@triton.jit(do_not_specialize=["length"])
def _value_loss_kernel(
    values, old_values, returns, mask, loss, counts, grad, length, clip, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    zeros = tl.zeros((BLOCK,), tl.float32)
    squares, tokens, clips = zeros, zeros, zeros
    for start in range(0, length, BLOCK):
        steps = start + tl.arange(0, BLOCK)
        at = row * length + steps
        acts = load_flags(mask, at, steps < length, True)
        value = tl.load(values + at, acts, other=0.0)
        old = tl.load(old_values + at, acts, other=0.0)
        target = tl.load(returns + at, acts, other=0.0)
        error, held_error = value - target, clamp(value, old - clip, old + clip) - target
        plain, bounded = error * error, held_error * held_error
        clipped = bounded > plain
        tl.store(grad + at, tl.where(clipped, 0.0, error), steps < length)
        squares += tl.where(clipped, bounded, plain)
        tokens += acts.to(tl.float32)
        clips += clipped.to(tl.float32)
    tl.store(loss + row, tl.sum(squares, 0) / 2)
    tl.store(counts + 2 * row, tl.sum(tokens, 0))
    tl.store(counts + 2 * row + 1, tl.sum(clips, 0))


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor | None,
    loss: Tensor,
    counts: Tensor,
    grad: Tensor,
    clip: float,
) -> None:
    rows, length = values.shape
    args = (values, old_values, returns, mask, loss, counts, grad, length, clip)
    launch(_value_loss_kernel, (rows,), *args, BLOCK=1024, num_warps=8)
