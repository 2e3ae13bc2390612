"""Recipes, and configs as TOML."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from fastrl.train.config import TrainConfig
from fastrl.train.settings.base import RunSettings
from fastrl.train.settings.sampling import as_options

FORMAT_VERSION = 1  # of config.toml, and so of the run folder that holds it
MAX_BYTES = 1 << 20

QUICK_START = "addition"
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}

Config = TypeVar("Config", bound=RunSettings)


def load_config(recipe_or_file: str | os.PathLike[str] = QUICK_START, **overrides: Any) -> TrainConfig:
    """A built-in recipe or a TOML file, with some settings replaced."""
    name = os.fspath(recipe_or_file)
    if name not in RECIPES and not Path(name).is_file():
        raise FileNotFoundError(f"{name!r} is neither a config file nor a recipe ({', '.join(RECIPES)})")
    return read_config(TrainConfig, RECIPES.get(name, Path(name)), overrides)


def read_config(kind: type[Config], path: Path, overrides: Mapping[str, Any] = {}) -> Config:
    settings = _read(path)
    if (command := settings.pop("command", kind.command)) != kind.command:
        raise ValueError(f"{path} is a config for `fastrl {command}`, not `fastrl {kind.command}`")
    try:
        merged = settings | {**overrides}
        if merged.get("env") != settings.get("env"):
            merged["env_args"] = overrides.get("env_args", {})
        elif all(isinstance(as_options(given.get("env_args")), dict) for given in (settings, overrides)):
            merged["env_args"] = as_options(settings["env_args"]) | as_options(overrides["env_args"])
        return kind(**merged)
    except ValueError as error:
        raise ValueError(str(error) if path in RECIPES.values() else f"{path}: {error}") from None


def recipe_summary(name: str) -> str:
    return RECIPES[name].read_text("utf-8").partition("\n")[0].removeprefix("# ")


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


def to_toml(config: RunSettings) -> str:
    """Without `out`, so that running a run folder's config again does not aim at that folder."""
    header = {"format_version": FORMAT_VERSION, "command": config.command}
    try:
        return tomli_w.dumps(header | config.model_dump(exclude_none=True, exclude={"out"}))
    except TypeError as error:
        raise ValueError(f"the settings cannot be stored as TOML, which has no null: {error}") from None
