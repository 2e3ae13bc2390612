"""The generated problems of reasoning-gym."""

import dataclasses
import difflib
import functools
from typing import Any

from fastrl.envs.adapters.evaluated import guarded_score, prepare
from fastrl.envs.adapters.global_random import GlobalRandom, narrowed
from fastrl.envs.base import Info, Step
from fastrl.envs.chat_env import Env
from fastrl.rewards.extraction import marked_answer

INSTRUCTION = "Put your final answer between <answer> and </answer>."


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
        prepare(factory.DATASETS[name][0])
        self._create = functools.partial(factory.create_dataset, name, size=1, **options)

    def reset(self, seed: int | None = None) -> tuple[str, Info]:
        seed = self.random.getrandbits(32) if seed is None else narrowed(seed)
        with GlobalRandom().lent(seed):  # a few generators draw from the global streams
            self.dataset = self._create(seed=seed)
            self.entry = self.dataset[0]
        return f"{self.entry['question'].rstrip()}\n\n{INSTRUCTION}", {"success": False}

    def step(self, action: str) -> Step:
        score = guarded_score(self.dataset, _answer(action) or None, self.entry)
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
