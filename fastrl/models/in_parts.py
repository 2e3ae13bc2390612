"""Saves weights that must first be made, such as merged ones, without holding them all at once."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

MOST_AT_ONCE, PART = 2 << 30, 1 << 29  # bytes
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def save_in_parts(
    model: Any, folder: Path, sizes: Mapping[str, int], make: Callable[[list[str]], dict[str, Tensor]]
) -> None:
    """`make` gives the tensors of some of the names in `sizes`. transformers writes each part."""
    if sum(sizes.values()) <= MOST_AT_ONCE:
        model.save_pretrained(folder, state_dict=make(list(sizes)))
        return
    folder.mkdir(parents=True, exist_ok=True)
    parts, files = _parts(sizes), dict[str, str]()
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        for number, names in enumerate(parts, 1):
            model.save_pretrained(scratch, state_dict=make(names))
            file = (scratch / WHOLE).rename(scratch / f"part-{number}")
            with safe_open(file, "pt") as stored:
                files |= dict.fromkeys(stored.keys(), f"model-{number:05}-of-{len(parts):05}.safetensors")
        for earlier in [folder / WHOLE, *folder.glob("model-*-of-*.safetensors")]:
            earlier.unlink(missing_ok=True)
        for number, final in enumerate(dict.fromkeys(files.values()), 1):
            (scratch / f"part-{number}").rename(folder / final)
        for other in scratch.iterdir():
            other.replace(folder / other.name)
    total = sum((folder / file).stat().st_size for file in {*files.values()})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")


def _parts(sizes: Mapping[str, int]) -> list[list[str]]:
    """A layer's weights stay together, and so do all others, since transformers may join or tie them."""
    layers = defaultdict(list)
    for name in sizes:
        layers[found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""].append(name)
    parts: list[list[str]] = [[]]
    for names in layers.values():
        if parts[-1] and sum(sizes[name] for name in parts[-1] + names) > PART:
            parts.append([])
        parts[-1] += names
    return parts
