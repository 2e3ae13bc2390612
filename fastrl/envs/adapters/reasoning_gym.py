"""The generated problems of reasoning-gym."""

import dataclasses
import difflib
import functools
import inspect
import re
import sys
from typing import Any

from fastrl.envs.adapters.global_random import GlobalRandom, narrowed
from fastrl.envs.base import Env, Info, Step
from fastrl.rewards.extraction import marked_answer

INSTRUCTION = "Put your final answer between <answer> and </answer>."
_FUNCTIONS = {
    "sin",
    "cos",
    "tan",
    "sec",
    "csc",
    "cot",
    "asin",
    "acos",
    "atan",
    "exp",
    "log",
    "ln",
    "sqrt",
    "pi",
}


class ReasoningGym(Env):
    """The first problem of the data set `name` under the episode's seed, scored by its own verifier."""

    def __init__(self, name: str, /, **options: Any) -> None:
        try:
            from reasoning_gym import factory
        except ImportError as error:
            raise ImportError(f"{name} needs reasoning-gym ({error}): pip install reasoning-gym") from error
        if name not in factory.DATASETS:
            nearest = ", ".join(difflib.get_close_matches(name, factory.DATASETS, cutoff=0))
            raise ValueError(f"reasoning-gym has no data set {name!r}; the nearest are {nearest}")
        config = factory.DATASETS[name][1]
        known = [field.name for field in dataclasses.fields(config) if field.name not in ("seed", "size")]
        if unknown := set(options) - set(known):
            raise ValueError(f"{name} has no option {min(unknown)!r}. Its options are {', '.join(known)}")
        try:
            getattr(config(**options), "validate", lambda: None)()
        except (AssertionError, TypeError) as error:
            raise ValueError(f"{name} refuses the options {options}: {error}") from error
        self._create = functools.partial(factory.create_dataset, name, size=1, **options)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        seed = self.random.getrandbits(32) if seed is None else narrowed(seed)
        with GlobalRandom().lent(seed):  # a few generators draw from the global streams
            self.dataset = self._create(seed=seed)
            self.entry = self.dataset[0]
        return f"{self.entry['question'].rstrip()}\n\n{INSTRUCTION}", {"success": False}

    def step(self, action: str) -> Step:
        answer = _answer(action)
        refused = _runs_answers(self.dataset.__module__) and _may_call(answer)
        score = 0.0 if refused else float(self.dataset.score_answer(answer or None, self.entry))
        return Step([], score, True, False, {"success": score >= 1})

    def demonstrate(self) -> str:
        if self.entry["answer"] is None:
            raise NotImplementedError(f"{type(self.dataset).__name__} gives no answer to demonstrate")
        return f"<answer>{self.entry['answer']}</answer>"


def _answer(action: str) -> str:
    said = action.rpartition("</think>")[2]
    _, tag, tail = said.rpartition("<answer>")
    if tag:
        return tail.partition("</answer>")[0].strip()
    return ("\\boxed" in said and marked_answer(said)) or said.strip()


@functools.cache
def _runs_answers(module: str) -> bool:
    """Some verifiers hand the model's answer to eval(), themselves or through sympy."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (OSError, TypeError, KeyError):
        return False
    return re.search(r"(?:\beval|parse_expr|sympify)\((?:[\w.]*answer|user_)", source) is not None


def _may_call(answer: str) -> bool:
    """Whether evaluating it could call anything but elementary functions."""
    if "(" not in answer:
        return False
    words = set(re.findall(r"[^\W\d]\w+", answer))
    return bool(words - _FUNCTIONS or re.search(r"""['"\\]|[^\x00-\x7f]""", answer))
