"""Generalised advantage estimation as a scan of affine maps.

All that a step needs from the future is one number, outlook = next value + lam * next advantage. An action
maps it to value + lam * (reward - value) + gamma * lam * outlook, and a masked step passes it on.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import launch
from fastrl_triton.numerics import load_flags


@triton.jit
def _compose(first_slope, first_offset, slope, offset):
    # The test keeps a NaN from crossing the end of an episode.
    return first_slope * slope, tl.where(slope == 0, offset, slope * first_offset + offset)


@triton.jit
def _load_steps(rewards, values, mask, dones, at, inside):
    acts = load_flags(mask, at, inside, True)
    reward = tl.load(rewards + at, inside, other=0.0)
    value = 0.0 if values is None else tl.load(values + at, inside, other=0.0)
    return acts, load_flags(dones, at, inside, False), reward, value


@triton.jit(do_not_specialize=["length"])
def _gae_kernel(
    rewards, values, mask, dones, bootstrap, advantages, returns, length, gamma, lam, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    carry = tl.full((), 0.0, tl.float32) if bootstrap is None else tl.load(bootstrap + row)
    for done in range(0, length, BLOCK):
        steps = length - 1 - done - lanes
        at, inside = (row + 1) * length - 1 - done - lanes, steps >= 0
        # Each lane holds the map of the step after its own, which makes the scan exclusive.
        acts, ends, reward, value = _load_steps(
            rewards, values, mask, dones, at + 1, inside & (steps + 1 < length)
        )
        slope = tl.where(acts, tl.where(ends, 0.0, gamma * lam), 1.0)
        offset = tl.where(acts, value + lam * (reward - value), 0.0)
        slope, offset = tl.associative_scan((slope, offset), 0, _compose)
        outlook = tl.where(slope == 0, offset, slope * carry + offset)
        carry = tl.sum(tl.where(lanes == BLOCK - 1, outlook, 0.0), 0)

        acts, ends, reward, value = _load_steps(rewards, values, mask, dones, at, inside)
        target = reward + tl.where(ends, 0.0, gamma * outlook)
        tl.store(advantages + at, tl.where(acts, target - value, 0.0), inside)
        tl.store(returns + at, tl.where(acts, target, 0.0), inside)


def gae(
    rewards: Tensor,
    values: Tensor | None,
    mask: Tensor | None,
    dones: Tensor | None,
    bootstrap: Tensor | None,
    advantages: Tensor,
    returns: Tensor,
    gamma: float,
    lam: float,
) -> None:
    rows, length = rewards.shape
    block, warps = (32, 1) if length <= 128 else (256, 4) if length <= 1024 else (1024, 8)
    args = (rewards, values, mask, dones, bootstrap, advantages, returns, length, gamma, lam)
    launch(_gae_kernel, (rows,), *args, BLOCK=block, num_warps=warps)
