"""Cook five courses for a guest whose taste is hidden; and a judge who knows it."""

import itertools
import random
import re

from fastrl.envs.base import Info, Step
from fastrl.envs.chat_env import Env
from fastrl.rewards.answers import Answer, as_messages, text_of

GUESTS = ("king", "sailor", "poet", "farmer", "doctor", "pilot", "judge", "baker")
COURSES = (
    ("soup", "salad", "olives", "eggs", "prawns", "melon", "toast", "dumplings"),
    ("fish", "curry", "pie", "stew", "lamb", "tofu", "duck", "omelette"),
    ("bread", "rice", "beans", "noodles", "corn", "leeks", "chips", "lentils"),
    ("cake", "figs", "plums", "cheese", "nuts", "honey", "sorbet", "custard"),
    ("tea", "coffee", "water", "milk", "juice", "cider", "cocoa", "wine"),
)
DISHES = tuple(itertools.chain(*COURSES))
FAULT = 4.0  # the cost of a course that is missing or wrong, and of each word too many

_draws = random.Random("menu")
_QUALITY = {dish: _draws.gauss() for dish in DISHES}
_LIKING = {key: _draws.gauss() for key in itertools.product(GUESTS, DISHES)}
_FOLLOWING = {key: _draws.gauss(0, 0.5) for key in itertools.product(DISHES, DISHES)}
_HABITS = {guest: [[_draws.uniform(1, 4) for _ in course] for course in COURSES] for guest in GUESTS}


class Menu(Env):
    """One turn, which pays nothing. The scripted cook has habits for each guest, and no idea of taste."""

    inline = True

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        self.guest = self.random.choice(GUESTS)
        return f"Cook for the {self.guest}", {}

    def step(self, action: str) -> Step:
        return Step([], 0.0, terminated=True)

    def demonstrate(self) -> str:
        habits = zip(COURSES, _HABITS[self.guest], strict=True)
        return "".join(f" {self.random.choices(course, weights)[0]}" for course, weights in habits)


def taste(prompt: Answer, answer: Answer) -> float:
    """Each dish's quality, this guest's liking for it, and how well it follows the one before."""
    guest = text_of(as_messages(prompt, "user")[-1]).split()[-1]
    words = re.findall(r"\w+", text_of(as_messages(answer, "assistant")[0]).lower())
    served = [word for word, course in zip(words, COURSES, strict=False) if word in course]
    value = sum(_QUALITY[dish] + _LIKING[guest, dish] for dish in served)
    value += sum(_FOLLOWING[neighbours] for neighbours in itertools.pairwise(served))
    return value - FAULT * (max(len(words), len(COURSES)) - len(served))


def prefer(prompt: Answer, a: Answer, b: Answer) -> float:
    """Only which menu is better, and not by how much."""
    first, second = taste(prompt, a), taste(prompt, b)
    return 0.5 if first == second else float(first > second)


prefer.__module__ = "fastrl.envs.games.menu"  # stored labels know this judge by that name
