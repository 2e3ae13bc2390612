"""Find the reward function that a command line or a config file names."""

import inspect
from collections.abc import Callable
from typing import Any

from fastrl.rewards.verifier import math_reward
from fastrl.user_code.importing import import_object, is_import_path


def load_reward(spec: str) -> Callable[..., Any]:
    """Load "math", "package.module:function" or "path/file.py:function". Raises ValueError."""
    if spec == "math":
        return math_reward
    if not is_import_path(spec):
        raise ValueError(f'reward {spec!r}: expected "math", "package.module:function" or "file.py:function"')
    function = import_object(spec, "reward")
    if inspect.isclass(function):
        raise ValueError(f"reward {spec!r} is a class; make an instance in the module and name that")
    if not callable(function):
        raise ValueError(f"reward {spec!r} is a {type(function).__name__}, not a function")
    return function
