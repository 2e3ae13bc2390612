"""Rounding to bfloat16 that is right on average, and the same every time.

An RL step is far smaller than the spacing of bfloat16, and pretrained weights lie exactly on that grid, so
rounding to nearest erases it. Here each weight has an offset of its own, uniform over the 16 bits that are
cut, and added before they are. A step of a hundredth of the spacing then moves one weight in a hundred.
"""

import functools

import torch
from torch import Tensor

PERIOD = 131_071  # a prime, so that no two nearby rows of a matrix have the same offsets


@functools.cache
def offsets(device: torch.device) -> Tensor:
    """Two periods of int32 in [0, 65536). They come from a hash, so no generator or version changes them."""
    x = torch.arange(PERIOD, device="cpu")
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        x = (x ^ x >> 15) * factor + 1 & 0xFFFFFFFF
    return (x >> 16).int().repeat(2).to(device)


def narrow(weight: Tensor, out: Tensor, table: Tensor, start: int, scale: float) -> None:
    """out = weight * scale in bfloat16. Element i of the float32 weight has offset (start + i) % PERIOD."""
    result = out if out.is_contiguous() else torch.empty_like(out, memory_format=torch.contiguous_format)
    values = (weight if scale == 1 else weight * scale).view(-1)
    scratch = values.new_empty(min(len(values), PERIOD))  # small enough to stay in a CPU's cache
    for part, halves in zip(values.split(PERIOD), result.view(-1).split(PERIOD), strict=True):
        # A NaN with every bit set would carry into the sign.
        bits = torch.nan_to_num(part, torch.nan, torch.inf, -torch.inf, out=scratch[: len(part)])
        bits = bits.view(torch.int32).add_(table[start : start + len(part)]).bitwise_right_shift_(16)
        halves.view(torch.int16).copy_(bits)
    if result is not out:
        out.copy_(result)
