"""Find the function or class that a command line or a config file names."""

import difflib
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def is_import_path(spec: str) -> bool:
    place, _, name = spec.rpartition(":")
    return bool(place) and name.isidentifier()


def import_object(spec: str, what: str) -> Any:
    """Load "package.module:name" or "path/file.py:name". Raises a ValueError that begins with `what`."""
    place, _, name = spec.rpartition(":")
    path = Path(place).expanduser().resolve() if place.endswith(".py") else None
    if path and not path.is_file():
        raise ValueError(f"{what} {spec!r}: there is no file {path}")
    # An installed command, unlike `python`, has neither folder on its path. Last, so they shadow nothing.
    for folder in [path.parent, Path.cwd()] if path else [Path.cwd()]:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        module = _import_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"{what} {spec!r}: importing {place} raised {type(error).__name__}: {error}"
        ) from error
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        nearest = ", ".join(difflib.get_close_matches(name, functions, n=8, cutoff=0)) or "no functions"
        origin = getattr(module, "__file__", None) or place
        raise ValueError(f"{what} {spec!r}: {origin} has no {name!r}; it has {nearest}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    # Named after the whole path: two names from one file share its state, and "math.py" replaces nothing.
    name = f"_fastrl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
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
