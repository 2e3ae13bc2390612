"""From per-row sums to one loss and its metrics."""

import torch
from torch import Tensor

from fastrl.ops import checks as check

REDUCTIONS = ("token_mean", "sequence_mean", "sequence_sum", "constant")


def denominator(tokens: Tensor, reduction: str, max_length: int | None = None) -> Tensor:
    """What `reduction` divides by, given each row's count of unmasked tokens. Empty rows do not count."""
    if reduction == "token_mean":
        return tokens.sum()
    sequences = torch.count_nonzero(tokens)
    if reduction != "constant":
        return sequences
    if max_length is None:
        raise ValueError("reduction='constant' needs max_length (the generation budget) or a normalizer")
    return sequences * check.number("max_length", max_length, 1, 1e30)


def reduce_rows(
    loss: Tensor, counts: Tensor, reduction: str, normalizer: float | Tensor | None, max_length: int | None
) -> tuple[Tensor, ...]:
    """The reduced loss, then the per-token mean of each column of `counts` but the first, the token count."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}; not {reduction!r}")
    totals = counts.sum(0)
    all_tokens = totals[0].clamp(min=1)
    if reduction == "sequence_mean":
        loss = loss / counts[:, 0].clamp(min=1)

    divisor: float | Tensor
    if isinstance(normalizer, Tensor):
        check.tensor("normalizer", normalizer, check.NUMBERS, (), (1,))
        if normalizer.is_cpu and not torch.compiler.is_compiling():
            check.number("normalizer", normalizer.item(), 0, 1e30)
        divisor = torch.where(normalizer == 0, 1, normalizer.detach()).reshape(()).to(loss.dtype)
    elif normalizer is not None:
        divisor = check.number("normalizer", normalizer, 0, 1e30) or 1.0
    elif reduction == "token_mean":
        divisor = all_tokens
    else:
        divisor = denominator(counts[:, 0], reduction, max_length).clamp(min=1)
    return loss.sum() / divisor, *(totals / all_tokens).unbind()[1:]
