"""The clipped value loss, its gradient and its metrics in one pass over a row."""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import launch
from fastrl_triton.numerics import clamp, load_actions, load_flags


@triton.jit
def _value_loss_kernel(
    values, old_values, returns, mask, loss, counts, grad, length, clip, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    zeros = tl.zeros((BLOCK,), tl.float32)
    squares, tokens, clips = zeros, zeros, zeros
    for start in range(0, length, BLOCK):
        inside = start + tl.arange(0, BLOCK) < length
        at = row * length + start + tl.arange(0, BLOCK)
        acts = load_flags(mask, at, inside, True)
        value = load_actions(values + at, inside, acts)
        old = load_actions(old_values + at, inside, acts)
        target = load_actions(returns + at, inside, acts)
        error, held_error = value - target, clamp(value, old - clip, old + clip) - target
        plain, bounded = error * error, held_error * held_error
        clipped = bounded > plain
        tl.store(grad + at, tl.where(clipped, 0.0, error), inside)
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
