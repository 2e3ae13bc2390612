"""Small puzzles on one kind of input, so that a model can be taught one after another."""

import re
from collections.abc import Callable
from itertools import accumulate

from fastrl.demos.moves import final_part
from fastrl.envs.base import Info, Step, check_count
from fastrl.envs.chat_env import Env

RULES: dict[str, Callable[[list[int]], list[int]]] = {
    "reverse": lambda digits: digits[::-1],
    "sort": sorted,
    "increment": lambda digits: [(digit + 1) % 10 for digit in digits],
    "peak": lambda digits: list(accumulate(digits, max)),
}


class Digits(Env):
    """Asks, say, "sort 31415", and pays 1 for exactly the right digits."""

    inline = True

    def __init__(self, rule: str = "sort", length: int = 6) -> None:
        if not isinstance(rule, str) or rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}, not {rule!r}")
        self.rule, self.length = rule, check_count("length", length, most=1000)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        digits = self.random.choices(range(10), k=self.length)
        self.answer = "".join(map(str, RULES[self.rule](digits)))
        return f"{self.rule} {''.join(map(str, digits))}", {"success": False}

    def step(self, action: str) -> Step:
        right = re.findall("[0-9]+", final_part(action))[-1:] == [self.answer]
        return Step([], float(right), True, False, {"success": right})

    def demonstrate(self) -> str:
        return self.answer
