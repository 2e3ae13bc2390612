"""Find the reward function that a command line or a config file names."""

import difflib
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fastrl.rewards.verifier import math_reward


def load_reward(spec: str) -> Callable[..., Any]:
    """Load "math", "package.module:function" or "path/file.py:function". Raises ValueError."""
    if spec == "math":
        return math_reward
    place, _, name = spec.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError(f'reward {spec!r}: expected "math", "package.module:function" or "file.py:function"')
    path = Path(place).expanduser().resolve() if place.endswith(".py") else None
    if path and not path.is_file():
        raise ValueError(f"reward {spec!r}: there is no file {path}")
    # An installed command, unlike `python`, has neither folder on its path. Last, so they shadow nothing.
    for folder in [path.parent, Path.cwd()] if path else [Path.cwd()]:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        module = _import_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"reward {spec!r}: importing {place} raised {type(error).__name__}: {error}"
        ) from error
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        nearest = ", ".join(difflib.get_close_matches(name, functions, n=8, cutoff=0)) or "no functions"
        origin = getattr(module, "__file__", None) or place
        raise ValueError(f"reward {spec!r}: {origin} has no {name!r}; it has {nearest}")
    function = getattr(module, name)
    if inspect.isclass(function):
        raise ValueError(f"reward {spec!r} is a class; make an instance in the module and name that")
    if not callable(function):
        raise ValueError(f"reward {spec!r} is a {type(function).__name__}, not a function")
    return function


def _import_file(path: Path) -> ModuleType:
    # Named after the whole path: two rewards from one file share its state, and "math.py" replaces nothing.
    name = f"_fastrl_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError("not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
