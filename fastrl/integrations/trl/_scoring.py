"""Log-probabilities of TRL's padded rows, from one packed pass in which equal prompts appear once."""

import torch
from torch import Tensor

from fastrl.models.loading import Model
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.types import Trajectory, Turn


def as_trajectories(input_ids: Tensor, attention_mask: Tensor, width: int) -> list[Trajectory]:
    """One for each row, whose last `width` columns are its completion.

    Empty if there is nothing to score, or if a row's padding is not all at its two ends.
    """
    prompt_mask, completion_mask = attention_mask.int().tensor_split([input_ids.shape[1] - width], 1)
    has_gaps = (prompt_mask.diff() < 0).any() or (completion_mask.diff() > 0).any()
    if has_gaps or not completion_mask.any() or not prompt_mask.any(1).all():
        return []
    edge = prompt_mask.shape[1]
    groups: dict[tuple[int, ...], int] = {}
    trajectories = []
    for row, before, after in zip(
        input_ids.tolist(), prompt_mask.sum(1).tolist(), completion_mask.sum(1).tolist(), strict=True
    ):
        ids = row[edge - before : edge + after]
        group = groups.setdefault(tuple(ids[:before]), len(groups))
        trajectories.append(Trajectory(ids, [Turn(before, len(ids), None)], [], group))
    return trajectories


def score(
    model: Model,
    trajectories: list[Trajectory],
    width: int,
    max_tokens: int,
    temperature: float,
    with_entropy: bool,
) -> list[Tensor]:
    """[logp], or [logp, entropy], each [trajectories, width] and 0 past the end of a completion."""
    shape = (len(trajectories), width)
    results = [torch.zeros(shape, device=model.device) for _ in range(1 + with_entropy)]
    for batch in pack(trajectories, max_tokens, model.device):
        for result, values in zip(
            results, packed_logprobs(model, batch, temperature, with_entropy), strict=True
        ):
            result[batch.members, : values.shape[1]] = values.float()
    return results
