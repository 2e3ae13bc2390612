"""Nim with one heap, against a scripted opponent."""

import random

from fastrl.demos.moves import NO_MOVE, last_integer
from fastrl.envs.base import Info, Step, check_chance, check_count
from fastrl.envs.chat_env import Env


class Nim(Env):
    """Players take 1 to `max_take` stones in turn, and taking the last pays 1. Every start can be won.

    Each side plays perfectly with the probability that is its skill, and otherwise at random.
    """

    inline = True

    def __init__(
        self, max_stones: int = 21, max_take: int = 3, opponent_skill: float = 0.5, skill: float = 1.0
    ) -> None:
        self.max_take = check_count("max_take", max_take, least=2)
        self.max_stones = check_count("max_stones", max_stones, least=max_take + 2)
        self.opponent_skill = check_chance("opponent_skill", opponent_skill)
        self.skill = check_chance("skill", skill)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        self.stones = 0
        while self.stones % (self.max_take + 1) == 0:
            self.stones = self.random.randint(self.max_take + 2, self.max_stones)
        self._opponent = random.Random(self.random.getrandbits(64))  # demonstrate() must not change its moves
        rules = f"Take 1 to {self.max_take} stones. Who takes the last wins. {self.stones} left."
        return rules, {"success": False}

    def step(self, action: str) -> Step:
        taken = last_integer(action)
        if taken is None or not 1 <= taken <= min(self.max_take, self.stones):
            return Step("That is no move.", NO_MOVE, True, False, {"success": False})
        self.stones -= taken
        if not self.stones:
            return Step("You win.", 1.0, True, False, {"success": True})
        taken = self._move(self._opponent, self.opponent_skill)
        self.stones -= taken
        state = f"{self.stones} left." if self.stones else "I win."
        return Step(f"I take {taken}. {state}", 0.0, not self.stones, False, {"success": False})

    def demonstrate(self) -> str:
        return str(self._move(self.random, self.skill))

    def _move(self, generator: random.Random, skill: float) -> int:
        winning = self.stones % (self.max_take + 1)
        if winning and generator.random() < skill:
            return winning
        return generator.randint(1, min(self.max_take, self.stones))
