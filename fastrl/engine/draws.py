"""From logits to draws: the sampling kernel's inputs, and what some samples need besides its result."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fastrl.engine.requests import Sample, TopLogprobs
from fastrl.ops import backends

_SETTINGS = np.dtype([("filters", np.float32, 4), ("seed", np.int64)])
_ROWS_AT_ONCE = 32  # bounds the copies of the logits

Tops = list[tuple[list[int], Tensor, Tensor]]  # some draws, with their top log-probs and those tokens


def sampling_inputs(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """The settings and seeds that the sampling kernel takes."""
    records = np.frombuffer(b"".join([sample.settings for sample in samples]), _SETTINGS)
    return records["filters"].copy(), records["seed"].copy()


def draw(logits: Tensor, samples: Sequence[Sample], counters: np.ndarray) -> tuple[Tensor, Tensor]:
    inputs = (torch.from_numpy(array).to(logits.device) for array in (*sampling_inputs(samples), counters))
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    logp = torch.empty_like(tokens, dtype=torch.float32)
    backends.kernels(backends.choose("sample", None, logits)).sample(logits, *inputs, tokens, logp)
    return tokens, logp


def refine(
    logits: Tensor, samples: Sequence[Sample], counters: np.ndarray, tokens: Tensor, logp: Tensor
) -> Tops:
    """Corrects in place the draws whose tokens are given or restricted, and finds the top log-probs."""
    alike = defaultdict(list)
    for index in [index for index, sample in enumerate(samples) if not sample.plain]:
        sample, params = samples[index], samples[index].params
        alike[bool(sample.given), params.allowed_token_ids, params.top_logprobs, params.temperature].append(
            index
        )
    tops = []
    for (given, allowed, count, temperature), indices in alike.items():
        for first in range(0, len(indices), _ROWS_AT_ONCE):
            rows = indices[first : first + _ROWS_AT_ONCE]
            z, chosen = logits[rows].float(), tokens[rows]
            sound = chosen >= 0
            if given:
                chosen = tokens.new_tensor([samples[row].tokens[counters[row]] for row in rows])
            elif allowed:
                ids = tokens.new_tensor(allowed)
                places, _ = draw(z[:, ids], [samples[row] for row in rows], counters[rows])
                chosen, sound = ids[places], sound & (places >= 0)
            z = (z - z.amax(1, keepdim=True)) / (temperature or 1.0)
            z -= z.logsumexp(1, keepdim=True)
            if given or allowed:
                tokens[rows] = torch.where(sound, chosen, -1)
                logp[rows] = z.gather(1, chosen[:, None])[:, 0]
            if count:
                tops.append((rows, *z.topk(min(count, z.shape[1]))))
    return tops


def by_draw(tops: Tops, draws: int) -> Iterable[TopLogprobs | None]:
    if not tops:
        return itertools.repeat(None, draws)
    result: list[TopLogprobs | None] = [None] * draws
    for rows, logprobs, tokens in tops:
        for row, values, ids in zip(rows, logprobs.tolist(), tokens.tolist(), strict=True):
            result[row] = dict(zip(ids, values, strict=True))
    return result
