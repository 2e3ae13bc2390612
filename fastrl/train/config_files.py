"""Recipes, and configs as TOML."""

import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fastrl.train.config import TrainConfig

FORMAT_VERSION = 1  # of config.toml, and so of the run folder that holds it
MAX_BYTES = 1 << 20

QUICK_START = "addition"
RECIPES: dict[str, dict[str, Any]] = {
    QUICK_START: {"steps": 60, "max_tokens": 12, "learning_rate": 1e-5, "eval_size": 200},
}


def load_config(recipe_or_file: str | os.PathLike[str] = QUICK_START, **overrides: Any) -> TrainConfig:
    """A built-in recipe or a TOML file, with some settings replaced."""
    name = os.fspath(recipe_or_file)
    if name in RECIPES:
        return TrainConfig(**RECIPES[name] | overrides)
    if not Path(name).is_file():
        raise FileNotFoundError(f"{name!r} is neither a config file nor a recipe ({', '.join(RECIPES)})")
    settings = _read(Path(name))
    try:
        return TrainConfig(**settings | overrides)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over 1 MiB, too large for a config; a data file goes after --data")
    data = path.read_bytes()
    try:
        settings = tomllib.loads(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    by_name: dict[str, Any] = {}
    for key, value in settings.items():
        name = key.strip().lower().replace("-", "_")  # as the flag spells it
        if name in by_name:
            raise ValueError(f"{path} sets {name} twice")
        by_name[name] = value
    version = by_name.pop("format_version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format_version {version!r}, and this fastrl reads {FORMAT_VERSION}")
    return by_name


def to_toml(config: TrainConfig) -> str:
    """Without `out`, so that running a run folder's config again does not aim at that folder."""
    return tomli_w.dumps(
        {"format_version": FORMAT_VERSION} | config.model_dump(exclude_none=True, exclude={"out"})
    )
