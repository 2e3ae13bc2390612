"""Environments by name."""

import difflib
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from fastrl.envs.adapters.gem import Gem
from fastrl.envs.adapters.reasoning_gym import ReasoningGym
from fastrl.envs.chat_env import ChatEnv, Env
from fastrl.envs.dataset import Dataset
from fastrl.envs.transforms.limits import TurnLimit
from fastrl.envs.transforms.tool_use import Tools
from fastrl.user_code.importing import import_object, is_import_path

Factory = Callable[..., Any]

_BUILT_IN: dict[str, Factory | str] = {  # the demos build on this package, so they are imported on use
    "dataset": Dataset,
    "math-tools": "fastrl.demos.math_tools:math_tools",
    "digits": "fastrl.demos.digits:Digits",
    "guess-number": "fastrl.demos.guess_number:GuessNumber",
    "mastermind": "fastrl.demos.mastermind:Mastermind",
    "median": "fastrl.demos.median:Median",
    "menu": "fastrl.demos.menu:Menu",
    "nim": "fastrl.demos.nim:Nim",
    "teacher": "fastrl.demos.teacher:Teacher",
    "two-hop": "fastrl.demos.two_hop:two_hop",
}
_ADAPTERS: dict[str, Factory] = {"gem": Gem, "reasoning-gym": ReasoningGym}
_registered = dict(_BUILT_IN)


def register(name: str, factory: Factory, /, **defaults: Any) -> None:
    """Let `make(name)` call `factory`, a class or a function. A name of your own can be registered anew."""
    if not isinstance(name, str) or not name or ":" in name:
        raise ValueError(f"an environment's name is text without a colon, not {name!r}")
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in environment; choose another name")
    if not callable(factory):
        raise TypeError(f"environment {name!r}: expected a class or a function, not {factory!r:.80}")
    _registered[name] = functools.partial(factory, **defaults) if defaults else factory


def make(name: str, /, **options: Any) -> Env:
    """A new environment, by a registered name, "file.py:Class", "module:Class", "gem:ID" and the like.

    A function that returns an environment serves as a class does. What is not an `Env` comes in a `ChatEnv`.
    """
    package, _, inner = name.partition(":")
    if package in _ADAPTERS and inner:
        return _ADAPTERS[package](inner, **options)
    factory = _registered.get(name) or _imported(name, os.getcwd())
    if isinstance(factory, str):
        factory = pkgutil.resolve_name(factory)
    try:
        env = factory(**options)
    except TypeError as error:
        if complaint := _complaint(factory, options):
            raise ValueError(f"environment {name!r} {complaint}") from error
        raise
    except ValueError as error:
        raise ValueError(f"environment {name!r}: {error}") from error
    if env is None:
        raise ValueError(f"environment {name!r} returned None, not an environment")
    try:
        return env if isinstance(env, Env) else ChatEnv(env)
    except TypeError as error:
        raise ValueError(f"environment {name!r}: {error}") from error


def conversation(bare: Factory, system_prompt: str | None, max_turns: int, tools: Sequence[str]) -> ChatEnv:
    """A new environment as a run plays it."""
    # As a transform, the limit lets a reward for the end of the episode be paid.
    env = ChatEnv(bare(), system_prompt).append_transform(TurnLimit(max_turns))
    return env.append_transform(Tools(*tools)) if tools else env


@functools.cache
def _imported(name: str, folder: str) -> Factory:
    """`folder` is only a key: a relative path names another file from another folder."""
    if not is_import_path(name):
        raise ValueError(
            f"there is no environment {name!r}{_suggestion(name, list(_registered))}. Choose from "
            f'{", ".join(_registered)}, or give "file.py:Class", "module:Class", "gem:ID" or '
            '"reasoning-gym:NAME"'
        )
    factory = import_object(name, "environment")
    if not callable(factory):
        raise ValueError(f"environment {name!r} must be a class or a function: each episode needs a new one")
    return factory


def _complaint(factory: Factory, options: dict[str, Any]) -> str | None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = [name for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD]
        unknown = [name for name in options if name not in signature.parameters]
        if unknown and len(known) == len(signature.parameters):
            listed = f"Its options are {', '.join(known)}" if known else "It takes none"
            return f"has no option {unknown[0]!r}{_suggestion(unknown[0], known)}. {listed}"
        return f"cannot be made: {error}"
    return None


def _suggestion(name: str, known: list[str]) -> str:
    return "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(name, known, n=1))
