"""GuessTheNumber, by GEM's rules."""

from fastrl.demos.moves import NO_MOVE, last_integer
from fastrl.envs.base import Info, Step, check_chance, check_count, check_flag
from fastrl.envs.chat_env import Env


class GuessNumber(Env):
    """A hit pays 1. With `near_miss`, a miss on the last turn pays for how close it was.

    The scripted player bisects with probability `skill`, and otherwise guesses anywhere in the range.
    """

    inline = True

    def __init__(
        self, low: int = 1, high: int = 20, max_turns: int = 20, near_miss: bool = True, skill: float = 1.0
    ) -> None:
        self.low = check_count("low", low, least=0)
        self.high = check_count("high", high, least=low + 1)
        self.max_turns = check_count("max_turns", max_turns)
        self.near_miss = check_flag("near_miss", near_miss)
        self.skill = check_chance("skill", skill)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        self.target = self.random.randint(self.low, self.high)
        self.guesses: list[int] = []
        return f"Guess my number from {self.low} to {self.high} in {self.max_turns} tries.", {
            "success": False
        }

    def step(self, action: str) -> Step:
        guess = last_integer(action)
        last = len(self.guesses) + 1 >= self.max_turns
        if guess is None:
            return Step("That is no number.", NO_MOVE, True, last, {"success": False})
        self.guesses.append(guess)
        if guess == self.target:
            return Step("Correct.", 1.0, True, False, {"success": True})
        valid = self.low <= guess <= self.high
        if last:
            closeness = 1 - abs(guess - self.target) / (self.high - self.low)
            reward = closeness if valid and self.near_miss else 0.0
            return Step(f"It was {self.target}.", reward, True, True, {"success": False})
        hint = "Higher." if guess < self.target else "Lower."
        return Step(hint if valid else "Out of range.", info={"success": False})

    def demonstrate(self) -> str:
        if self.random.random() >= self.skill:
            return str(self.random.randint(self.low, self.high))
        low = max([self.low, *(guess + 1 for guess in self.guesses if guess < self.target)])
        high = min([self.high, *(guess - 1 for guess in self.guesses if guess > self.target)])
        return str((low + high) // 2)
