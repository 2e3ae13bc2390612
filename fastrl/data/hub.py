"""Data sets that the `datasets` library loads: saved folders, folders of data files, and names on the hub."""

import os
import re
from typing import Any

from fastrl.data.limits import check_size

_SPEC = re.compile(r"(?P<name>.+?)(?::(?P<config>[^:/\[\]]+))?:(?P<split>[\w.-]+(?:\[[-\d%:]*\])?(?:\+.+)?)")
_HUB_NAME = re.compile(r"\w[\w.-]*(?:/[\w.-]+)?")


def names_a_data_set(data: str) -> bool:
    """A name on the hub needs its split, so that a mistyped path is never looked up there."""
    if os.path.exists(data):
        return os.path.isdir(data)
    spec = _SPEC.fullmatch(data)
    if spec is None or os.path.isfile(spec["name"]):
        return False
    return os.path.isdir(spec["name"]) or _HUB_NAME.fullmatch(spec["name"]) is not None


def load_split(data: str) -> Any:
    """The `datasets.Dataset` of FOLDER, FOLDER:SPLIT or NAME[:CONFIG]:SPLIT."""
    try:
        import datasets
    except ImportError:
        raise ValueError(f"{data}: to read a data set, pip install 'fastrl-engine[datasets]'") from None

    spec = None if os.path.isdir(data) else _SPEC.fullmatch(data)
    name, config, split = spec.groups() if spec else (data, None, None)
    is_saved = any(os.path.isfile(os.path.join(name, file)) for file in ("state.json", "dataset_dict.json"))
    try:
        loaded = (
            datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config, split=split)
        )
    except Exception as error:  # the library's own errors have no common base
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ValueError(f"{data}: cannot be loaded as a data set: {error}{cause}") from error
    if is_saved and (config or (split and not isinstance(loaded, dict))):
        raise ValueError(f"{data}: this saved data set has no {'configs' if config else 'splits'} to name")
    if isinstance(loaded, dict):
        if split not in loaded and (split or len(loaded) != 1):
            raise ValueError(f"{name} has the splits {', '.join(map(str, loaded))}; name one as {name}:SPLIT")
        loaded = loaded[split or next(iter(loaded))]
    check_size(data, loaded.data.nbytes)
    return loaded.with_format(None)
