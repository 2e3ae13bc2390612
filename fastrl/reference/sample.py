"""Sampling by sorting, then inverting the cumulative distribution in token order."""

import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
_GOLDEN, _MIX_1, _MIX_2 = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def sample(logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    """`settings` is [B, 4]: temperature, top-k, top-p, min-p. A row with no distribution gives token -1."""
    dtype = torch.float32 if logits.device.type == "mps" else torch.float64
    temperature, top_k, top_p, min_p = settings.to(dtype).split(1, dim=1)
    z = logits.to(dtype)
    greedy = temperature == 0
    top = z.amax(1, keepdim=True)
    valid = top.isfinite()
    z = torch.where(valid, z - top, 0.0)
    log_p = (z / torch.where(greedy, 1.0, temperature)).log_softmax(1)

    mass = torch.where(survivors(z, log_p.exp(), top_k, top_p, min_p), log_p.exp(), 0.0).cumsum(1)
    target = uniform(seeds, counters, dtype)[:, None] * mass[:, -1:]
    drawn = ((mass <= target) & (mass < mass[:, -1:])).sum(1, keepdim=True)
    tokens = torch.where(greedy, z.argmax(1, keepdim=True), drawn)
    logp = torch.where(valid, log_p.gather(1, tokens), torch.nan)
    return torch.where(valid, tokens, -1)[:, 0], logp[:, 0].to(
        torch.promote_types(logits.dtype, torch.float32)
    )


def survivors(z: Tensor, p: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Top-k, then top-p on what is left, then min-p. Tokens with equal logits stand or fall together."""
    ranked, order = z.sort(1, descending=True)
    k = torch.where(top_k > 0, top_k, z.shape[1]).clamp(max=z.shape[1]).long()
    floor = ranked.gather(1, k - 1)
    mass = torch.where(ranked >= floor, p.gather(1, order), 0.0).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=z.shape[1] - 1)
    floor = torch.where(top_p < 1, ranked.gather(1, last), floor)
    return (z >= floor) & (p >= min_p * p.amax(1, keepdim=True))


def uniform(seeds: Tensor, counters: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Draw number `counter` of the stream `seed`, in [0, 1). Every backend uses this generator."""
    bits = _mix(_mix(seeds + _GOLDEN) + (counters + 1) * _GOLDEN)
    return _shift_right(bits, 11).to(dtype) * 2.0**-53


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 30)) * _MIX_1
    x = (x ^ _shift_right(x, 27)) * _MIX_2
    return x ^ _shift_right(x, 31)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)  # torch shifts the sign bit in
