"""Stored weights, read one tensor at a time."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastrl.run.folder import is_run

Source = str | os.PathLike[str]
OF_A_CHECKPOINT = "weight/"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Weights:
    """Of a model's folder or name, a run folder, a checkpoint, or any other safetensors file."""

    def __init__(self, source: Source) -> None:
        self.source = os.path.expanduser(source)
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _files(self.source):
            try:
                with safe_open(path, "pt") as file:
                    prefix = OF_A_CHECKPOINT if "fastrl" in (file.metadata() or {}) else ""
                    for key in file.keys():  # noqa: SIM118
                        if key.startswith(prefix) and file.get_slice(key).get_dtype().startswith(("F", "BF")):
                            self._places[_name(key.removeprefix(prefix))] = (path, key)
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is not a readable safetensors file: {error}") from None

    @property
    def names(self) -> set[str]:
        return set(self._places)

    def __getitem__(self, name: str) -> Tensor:
        path, key = self._places[name]
        with safe_open(path, "pt") as file:  # anew, or all that was read would stay mapped
            return file.get_tensor(key).float()


def _name(key: str) -> str:
    """Some models on the hub are stored without the prefix that saving them again adds."""
    return key.removeprefix("model.").removeprefix("transformer.")


def _files(source: str) -> list[Path]:
    path = Path(source)
    if path.is_file():
        return [path]
    if is_run(path):
        return _model_files(source, lambda name: path / "model" / name)
    if path.is_dir():
        return _model_files(source, path.joinpath)
    if path.is_absolute() or source.startswith(".") or path.suffix == ".safetensors":
        raise FileNotFoundError(f"{source} does not exist")
    return _model_files(source, lambda name: _from_the_hub(source, name))


def _model_files(source: str, find: Callable[[str], Path | None]) -> list[Path]:
    if (single := find(SINGLE)) and single.is_file():
        return [single]
    if not ((index := find(INDEX)) and index.is_file()):
        raise FileNotFoundError(f"{source} is no model or finished run: there is no {SINGLE}")
    try:
        shards = sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{index} is not an index of weights") from None
    return [find(name) or index.with_name(name) for name in shards]


def _from_the_hub(model: str, name: str) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(model, name)
    except OSError:
        return None
    return Path(found) if found else None
