"""Finds the reward function or the judge that a command line or a config file names."""

import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from fastrl.rewards.judges.base import Judge
from fastrl.rewards.judges.function import FunctionJudge
from fastrl.rewards.judges.labels import LabelStore, Remembering
from fastrl.rewards.judges.person import PersonJudge
from fastrl.rewards.judges.reward import RewardJudge
from fastrl.rewards.verifier import math_reward
from fastrl.user_code.importing import import_object, is_import_path
from fastrl.user_code.worker import function_in_worker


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
    function = _imported(spec, "reward")
    if not callable(function):
        raise ValueError(f"reward {spec!r} is a {type(function).__name__}, not a function")
    return function


def load_judge(
    spec: str,
    labels: str | os.PathLike[str] | None = None,
    device: str = "auto",
    timeout: float | None = None,
) -> Judge:
    """With `labels`, a file, the judge is `Remembering`. Raises ValueError.

    `timeout` is in seconds, for one call of a judge that is a function or a reward function.
    """
    if labels is None:
        return _judge(spec, device, timeout)
    store = LabelStore(labels)  # a bad file fails before a model is loaded
    return Remembering(_judge(spec, device, timeout), store)


def _judge(spec: str, device: str, timeout: float | None) -> Judge:
    kind, colon, rest = spec.partition(":")
    if kind == "person":
        return PersonJudge(source=spec)
    if kind == "reward" and colon:
        return RewardJudge(load_reward(rest, device), bradley_terry=False, source=spec, timeout=timeout)
    if names_a_model(spec):
        model = load_reward(spec, device)
        return model if isinstance(model, Judge) else RewardJudge(model)
    if not is_import_path(spec):
        raise ValueError(
            f'judge {spec!r}: expected "file.py:function", "package.module:function", "reward:REWARD", '
            '"model:NAME", "classifier:NAME", "llm:NAME" or "person"'
        )
    found = _imported(spec, "judge")
    if isinstance(found, Judge):
        return found
    if not callable(found):
        raise ValueError(f"judge {spec!r} is a {type(found).__name__}, not a function or a Judge")
    return FunctionJudge(found, source=spec, timeout=timeout)


def _imported(spec: str, what: str) -> Any:
    found = function_in_worker(spec) or import_object(spec, what)
    if inspect.isclass(found):
        raise ValueError(f"{what} {spec!r} is a class; make an instance in the module and name that")
    return found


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
