"""Recipes, and configs as TOML."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from fastrl.config.base import as_options, by_setting
from fastrl.config.offline import DpoConfig, RewardConfig, SftConfig
from fastrl.config.run import RunSettings
from fastrl.config.train import TrainConfig
from fastrl.data import inline

FORMAT_VERSION = 1  # of config.toml, and so of the run folder that holds it
MAX_BYTES = 1 << 20

DEFAULT_RECIPE = "addition"
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}

Config = TypeVar("Config", bound=RunSettings)


def load_config(recipe_or_file: str | os.PathLike[str] = DEFAULT_RECIPE, **overrides: Any) -> TrainConfig:
    """Reads a built-in recipe or a TOML file, with some settings replaced."""
    name = os.fspath(recipe_or_file)
    if name not in RECIPES and not Path(name).is_file():
        raise FileNotFoundError(f"{name!r} is neither a config file nor a recipe ({', '.join(RECIPES)})")
    return read_config(TrainConfig, RECIPES.get(name, Path(name)), overrides)


def read_config(kind: type[Config], path: Path, overrides: Mapping[str, Any] = {}) -> Config:
    settings = _with_rows(_read(path), path.parent)
    if (command := settings.pop("command", kind.command)) != kind.command:
        raise ValueError(f"{path} is a config for `fastrl {command}`, not `fastrl {kind.command}`")
    try:
        merged = settings | {**overrides}
        if merged.get("env") != settings.get("env"):
            merged["env_args"] = overrides.get("env_args", {})
        elif all(isinstance(as_options(given.get("env_args")), dict) for given in (settings, overrides)):
            merged["env_args"] = as_options(settings["env_args"]) | as_options(overrides["env_args"])
        if isinstance(variables := as_options(overrides.get("chat_template_kwargs")), dict):
            merged["chat_template_kwargs"] = as_options(settings.get("chat_template_kwargs", {})) | variables
        return kind(**merged)
    except ValueError as error:
        raise ValueError(str(error) if path in RECIPES.values() else f"{path}: {error}") from None


def read_run_config(run: Path, overrides: Mapping[str, Any] = {}) -> RunSettings:
    """Reads the config of a run folder, whichever command made it."""
    kinds = {kind.command: kind for kind in (TrainConfig, SftConfig, RewardConfig, DpoConfig)}
    path = run / "config.toml"
    return read_config(kinds.get(_read(path).get("command", ""), TrainConfig), path, overrides)


def recipe_summary(name: str) -> str:
    return RECIPES[name].read_text("utf-8").partition("\n")[0].removeprefix("# ")


def _with_rows(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Gives a config, and each of its tasks, the rows that were given in Python and kept in `folder`."""
    settings: dict[str, Any] = {name: inline.recall(value, folder) for name, value in table.items()}
    if isinstance(tasks := settings.get("tasks"), list):
        settings["tasks"] = [_with_rows(task, folder) if isinstance(task, dict) else task for task in tasks]
    return settings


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
    try:
        by_name = by_setting(settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    version = by_name.pop("format_version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format_version {version!r}, and this fastrl reads {FORMAT_VERSION}")
    return by_name


def to_toml(config: RunSettings) -> str:
    """Leaves `out` out, so that running a run folder's config again does not aim at that folder."""
    header = {"format_version": FORMAT_VERSION, "command": config.command}
    try:
        return tomli_w.dumps(header | config.model_dump(exclude_none=True, exclude={"out"}))
    except TypeError as error:
        raise ValueError(f"the settings cannot be stored as TOML, which has no null: {error}") from None
