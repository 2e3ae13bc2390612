"""Break a code from counts of right and misplaced digits."""

import itertools
import re
from collections import Counter

from fastrl.demos.moves import NO_MOVE, final_part
from fastrl.envs.base import Info, Step, check_chance, check_count
from fastrl.envs.chat_env import Env


class Mastermind(Env):
    """The code is `length` digits from 1 to `colors`, which may repeat. Finding it pays 1.

    With probability `skill` the scripted player tries a code that fits all it was told, and otherwise any.
    """

    inline = True

    def __init__(self, length: int = 3, colors: int = 4, max_turns: int = 8, skill: float = 1.0) -> None:
        self.length = check_count("length", length, most=6)
        self.digits = "123456789"[: check_count("colors", colors, least=2, most=9)]
        self.max_turns = check_count("max_turns", max_turns)
        self.skill = check_chance("skill", skill)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        self.code = self._any_code()
        self.guesses: list[str] = []
        rules = (
            f"Guess my code of {self.length} digits from 1 to {self.digits[-1]} in {self.max_turns} tries."
        )
        return rules, {"success": False}

    def step(self, action: str) -> Step:
        runs = (
            re.sub(r"\D", "", run) for run in re.findall(r"[0-9](?:[ ,-]{0,2}[0-9])*", final_part(action))
        )
        codes = [run for run in runs if len(run) == self.length]
        last = len(self.guesses) + 1 >= self.max_turns
        if not codes:
            return Step("That is no code.", NO_MOVE, True, last, {"success": False})
        self.guesses.append(codes[-1])
        if codes[-1] == self.code:
            return Step("Correct.", 1.0, True, False, {"success": True})
        exact, misplaced = _compare(codes[-1], self.code)
        return Step(f"{exact} exact, {misplaced} misplaced.", 0.0, last, last, {"success": False})

    def demonstrate(self) -> str:
        if self.random.random() >= self.skill or not self.guesses:
            return self._any_code()
        hints = [(guess, _compare(guess, self.code)) for guess in self.guesses]
        codes = map("".join, itertools.product(self.digits, repeat=self.length))
        return next(code for code in codes if all(_compare(guess, code) == hint for guess, hint in hints))

    def _any_code(self) -> str:
        return "".join(self.random.choices(self.digits, k=self.length))


def _compare(guess: str, code: str) -> tuple[int, int]:
    exact = sum(a == b for a, b in zip(guess, code, strict=True))
    return exact, (Counter(guess) & Counter(code)).total() - exact
