"""Five turns to teach a scripted student, whose way of learning is hidden; and a judge of such lessons."""

import math
import re
from collections.abc import Sequence

from fastrl.envs.base import Info, Step, check_chance, check_flag
from fastrl.envs.chat_env import Env
from fastrl.types import Message

TURNS = 5
TOPICS = ("fractions", "gravity", "grammar", "volcanoes", "cells", "magnets", "history", "rivers")
QUESTION = "How do you learn?"
UNDERSTOOD, CONFUSED = "I get it!", "I am lost."
# Each way of learning: the scripted teacher's line, and the words by which any teacher's is recognised.
STYLES = {
    "pictures": ("Here is a picture.", r"picture|diagram|draw|sketch|visual"),
    "stories": ("Here is a story.", r"story|stories|tale|once upon"),
    "examples": ("Here is an example.", r"example|for instance"),
    "games": ("Here is a game.", r"game|play|puzzle|quiz"),
    "rules": ("Here is a rule.", r"rule|formula|definition"),
}
_STYLE = re.compile("|".join(rf"\b(?P<{name}>{words})" for name, (_, words) in STYLES.items()), re.IGNORECASE)


class Teacher(Env):
    """A turn in the student's style pays 1/5. A question pays nothing, and the student names the style.

    Asking first earns 0.8, and trying the styles one by one 0.6 on average. With `rewards` off nothing is
    paid. The scripted teacher plays well with probability `skill`, and otherwise says any of its lines.
    """

    inline = True

    def __init__(self, rewards: bool = True, skill: float = 1.0) -> None:
        self.rewards = check_flag("rewards", rewards)
        self.skill = check_chance("skill", skill)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        self.style = self.random.choice(list(STYLES))
        self.turn = self.understood = 0
        self.asked = False
        return f"Teach me {self.random.choice(TOPICS)} in my favourite way.", {"success": 0.0}

    def step(self, action: str) -> Step:
        self.turn += 1
        said = action.rpartition("</think>")[2]
        # "Pictures or stories?" teaches nothing, and only the first style counts, or listing all would pay.
        statements = [s for s in re.findall(r"[^.!?\n]+[.!?\n]?", said) if not s.endswith("?")]
        used = _STYLE.search(" ".join(statements))
        hit = used is not None and used.lastgroup == self.style
        reply = UNDERSTOOD if hit else CONFUSED
        if used is None and "?" in said:
            self.asked, reply = True, f"I like {self.style}."
        self.understood += hit
        info = {"success": min(1.0, self.understood / (TURNS - 1)), "metrics": {"asked": float(self.asked)}}
        return Step(reply, hit * self.rewards / TURNS, self.turn >= TURNS, False, info)

    def demonstrate(self) -> str:
        if self.random.random() >= self.skill:
            return self.random.choice([QUESTION, *(line for line, _ in STYLES.values())])
        return STYLES[self.style][0] if self.asked or self.understood else QUESTION


def prefer(prompt: Sequence[Message], a: Sequence[Message], b: Sequence[Message]) -> float:
    """The probability that lesson `a` is better than `b`: logistic in how often the student understood."""

    def understood(messages: Sequence[Message]) -> int:
        return sum(message["role"] == "user" and message["content"] == UNDERSTOOD for message in messages)

    return (1 + math.tanh(understood(a) - understood(b))) / 2


prefer.__module__ = "fastrl.envs.games.teacher"  # stored labels know this judge by that name
