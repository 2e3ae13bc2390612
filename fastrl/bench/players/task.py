"""The prompts and rewards that every trainer gets."""

import functools
import random
from collections.abc import Callable
from typing import Any

from fastrl.bench.workload import Workload

LEARNING_RATE = 1e-6
MOST_STEPS = 100


def words(workload: Workload, tokenizer: Any) -> list[str]:
    """Each is one token, with its leading space."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    spellings = (f" {tokenizer.decode([i]).strip()}" for i in range(min(workload.vocab, 4000)))
    return sorted({word for word in spellings if word[1:].isalpha() and len(encode(word)) == 1})


def prompts(workload: Workload, tokenizer: Any) -> list[str]:
    """Texts of exactly the workload's length, in random words, for every step. No two start alike."""
    draw, known = random.Random(0), words(workload, tokenizer)
    firsts = draw.sample(known, MOST_STEPS * workload.prompts)
    texts = [first + "".join(draw.choices(known, k=workload.prompt_tokens - 1)) for first in firsts]
    if {len(tokenizer.encode(text)) for text in texts} != {workload.prompt_tokens}:
        raise RuntimeError(f"this tokenizer does not give prompts of {workload.prompt_tokens} tokens")
    return texts


def reward(workload: Workload, any_length: bool = False) -> Callable[..., list[float]]:
    """Differs for each sample of a group and never equals their mean, so nothing can be dropped."""

    def rank(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        if not any_length:
            workload.check(completion_ids)
        if (count := len(set(map(str, prompts)))) != workload.prompts:
            raise RuntimeError(f"the batch has {count} prompts, not {workload.prompts}")
        return [2.0 ** -(i % workload.samples) for i in range(len(prompts))]

    return rank
