"""Brings the rows of a prompt back into one micro-batch, after TRL has shuffled them apart."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Batch = dict[str, Any]

_ROW_WISE_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def rows_are_independent(trainer: Any) -> bool:
    """Whether a row adds the same to the gradient whichever micro-batch it is in.

    "bnpo" and the entropy bonus divide by the micro-batch's tokens, the entropy mask is its quantile, and
    experts are balanced within it. RLOOTrainer has no settings for the first three.
    """
    return (
        getattr(trainer, "loss_type", "grpo") in _ROW_WISE_LOSSES
        and getattr(trainer, "top_entropy_quantile", 1) >= 1
        and not getattr(trainer, "_entropy_bonus_enabled", False)
        and not trainer.aux_loss_enabled
    )


def regroup(batches: list[Batch], window: int) -> list[Batch]:
    """The same rows, sorted by prompt within each run of `window` micro-batches."""
    runs = (batches[start : start + window] for start in range(0, len(batches), window))
    return [batch for run in runs for batch in _sort(run)]


def _sort(batches: list[Batch]) -> list[Batch]:
    prompts = torch.cat([batch["prompt_ids"] for batch in batches])
    order = torch.unique(prompts, dim=0, return_inverse=True)[1].argsort(stable=True)
    result = [dict(batch) for batch in batches]
    for key, value in batches[0].items():
        if value is not None and value.dim() > 0:
            parts = _join([batch[key] for batch in batches])[order].chunk(len(batches))
            for batch, part in zip(result, parts, strict=True):
                batch[key] = part
    return result


def _join(parts: list[Tensor]) -> Tensor:
    """TRL has cut each micro-batch to its own longest completion; the zeros added here are masked."""
    if parts[0].dim() == 1:
        return torch.cat(parts)
    width = max(part.shape[1] for part in parts)
    return torch.cat([functional.pad(part, (0, width - part.shape[1])) for part in parts])
