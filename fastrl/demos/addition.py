"""The built-in task: generated sums, so that a run needs no data."""

import itertools
import random

from fastrl.types import Problem

LARGEST = 30


def addition_problems(held_out: int) -> tuple[list[Problem], list[Problem]]:
    """(train, held out). A sum and its mirror image are on the same side, so none held out is trained on."""
    pairs = list(itertools.combinations_with_replacement(range(LARGEST + 1), 2))
    random.Random(0).shuffle(pairs)  # one split for every run, so that any model can be evaluated on it

    def problems(chosen: list[tuple[int, int]]) -> list[Problem]:
        ordered = (order for a, b in chosen for order in dict.fromkeys([(a, b), (b, a)]))
        return [Problem(f"What is {a} + {b}?", {"answer": str(a + b)}, f"{a} + {b}") for a, b in ordered]

    cut = len(pairs) // 4
    return problems(pairs[cut:]), problems(pairs[:cut])[:held_out]
