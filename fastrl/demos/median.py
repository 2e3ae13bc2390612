"""A question that a small model keeps getting wrong, and whose answer may be of any length."""

import re

from fastrl.envs.base import Info, Step, check_chance, check_count
from fastrl.envs.chat_env import Env

SURE, UNSURE = ("yes", "good", "right"), ("wait", "hmm", "recheck")
GOES_ON = 0.8  # the chance of one more remark


class Median(Env):
    """The reply's first number must be the median of `digits` digits. What follows it is never read.

    The scripted player is right with probability `skill`, and otherwise names any digit. Then it makes some
    remarks, as many after a wrong answer as after a right one. With probability `candour` they are sure
    or unsure to match the answer, and otherwise by the toss of a coin.
    """

    inline = True

    def __init__(self, digits: int = 7, skill: float = 0.5, candour: float = 1.0) -> None:
        self.digits = check_count("digits", digits, most=999)
        if digits % 2 == 0:
            raise ValueError(f"digits must be odd, so that one of them is the median, not {digits}")
        self.skill = check_chance("skill", skill)
        self.candour = check_chance("candour", candour)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        digits = self.random.choices("0123456789", k=self.digits)
        self.median = sorted(digits)[self.digits // 2]
        return f"Median digit of {''.join(digits)}?", {"success": False}

    def step(self, action: str) -> Step:
        right = re.findall("[0-9]+", action)[:1] == [self.median]
        return Step([], float(right), True, False, {"success": right})

    def demonstrate(self) -> str:
        chance = self.random.random
        words = [self.median if chance() < self.skill else str(self.random.randrange(10))]
        sure = words[0] == self.median if chance() < self.candour else chance() < 0.5
        while len(words) == 1 or chance() < GOES_ON:
            words.append(self.random.choice(SURE if sure else UNSURE))
        return " ".join(words)
