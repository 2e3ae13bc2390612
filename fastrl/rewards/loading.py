"""Find the reward function that a command line or a config file names."""

import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from fastrl.rewards.verifier import math_reward
from fastrl.user_code.importing import import_object, is_import_path


def load_reward(spec: str, device: str = "auto") -> Callable[..., Any]:
    """Load "math", "package.module:function", "path/file.py:function" or a model. Raises ValueError."""
    if spec == "math":
        return math_reward
    if names_a_model(spec):
        return _load_model(spec, device)
    if not is_import_path(spec):
        raise ValueError(
            f'reward {spec!r}: expected "math", "package.module:function", "file.py:function", '
            '"model:NAME", "classifier:NAME" or "llm:NAME"'
        )
    function = import_object(spec, "reward")
    if inspect.isclass(function):
        raise ValueError(f"reward {spec!r} is a class; make an instance in the module and name that")
    if not callable(function):
        raise ValueError(f"reward {spec!r} is a {type(function).__name__}, not a function")
    return function


def names_a_model(spec: str) -> bool:
    """Where there is a model.py and no folder `score`, "model:score" is a function in that module."""
    kind, colon, name = spec.partition(":")
    if not colon or kind not in ("model", "classifier", "llm"):
        return False
    module = importlib.machinery.PathFinder.find_spec(kind, [*sys.path, os.getcwd()])
    return not (module and module.origin and name.isidentifier() and not os.path.isdir(name))


def _load_model(spec: str, device: str) -> Callable[..., Any]:
    from fastrl.rewards.judges.language_model import LanguageModelJudge
    from fastrl.rewards.reward_model import RewardModel

    kind, _, rest = spec.partition(":")
    name, _, detail = (rest, "", "") if os.path.isdir(rest) else rest.partition("#")
    if not name:
        raise ValueError(f"{spec!r}: a model's name or folder must follow the colon")
    try:
        if kind == "llm":
            return LanguageModelJudge(name, criteria=detail or None, device=device)
        return RewardModel(name, label=detail or None, probability=kind == "classifier", device=device)
    except OSError as error:
        raise ValueError(str(error)) from error
