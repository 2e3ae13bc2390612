"""Plain PyTorch behind the signatures of the kernels that the engine calls directly."""

from torch import Tensor

from fastrl.reference import sample as reference
from fastrl.reference.paged import append_kv, paged_attention

__all__ = ["append_kv", "obstacle", "paged_attention", "sample"]


def obstacle(device: str) -> str | None:
    return None


def sample(
    logits: Tensor, settings: Tensor, seeds: Tensor, counters: Tensor, tokens: Tensor, logp: Tensor
) -> None:
    tokens[:], logp[:] = reference.sample(logits, settings, seeds, counters)
