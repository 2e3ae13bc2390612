"""The functions of `trl.trainer.utils` that read logits."""

import torch
from torch import Tensor

from fastrl import ops
from fastrl.integrations._entropy import entropy
from fastrl.reference.logprobs import IGNORED
from fastrl.reference.precision import widen


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """log softmax(logits[..., V] / temperature) at index[...] or index[..., K]; 0 where `row_mask` is 0."""
    if index.dim() != logits.dim():
        tokens = index if row_mask is None else index.long().masked_fill(row_mask == 0, IGNORED)
        return ops.logprobs(logits, tokens, temperature=temperature)

    # The kernel scores the likeliest of the K, and the others differ from it as their logits do.
    picked = widen(logits.gather(-1, index))
    best, where = picked.max(-1, keepdim=True)
    anchor = ops.logprobs(logits, index.gather(-1, where).squeeze(-1), temperature=temperature)
    logp = anchor[..., None] + (picked - torch.where(best.isinf(), 0.0, best)) / temperature
    if row_mask is None:
        return logp
    return logp.masked_fill((row_mask[..., None] if row_mask.dim() < logp.dim() else row_mask) == 0, 0.0)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """The entropy of each row of logits[..., V], in nats. Nothing is copied, so there are no chunks."""
    return entropy(logits)
