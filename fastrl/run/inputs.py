"""Checksums of the data that a run began with, so that it does not go on with other data in any stage."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

from fastrl.run import checkpoints
from fastrl.run.folder import INPUTS, WARMED_UP, WARMING_UP
from fastrl.run.run import Run

MADE_OF_THE_DATA = (WARMING_UP, WARMED_UP, "sft/model", "pairs.jsonl", checkpoints.FINAL)

Inputs = dict[
    str, tuple[str, Iterable[Any]]
]  # by a key that stays: what a message calls the data, and its items


def pin(run: Run, inputs: Inputs) -> None:
    """Raises a ValueError if any has changed while the folder holds something that was made of the old."""

    def compare_and_write() -> None:
        now = {key: checksum(items) for key, (_, items) in inputs.items()}
        kept = [*checkpoints.saved(run.path), *filter(lambda n: (run.path / n).exists(), MADE_OF_THE_DATA)]
        if not kept:
            run.folder.replace(INPUTS, lambda file: file.write_text(json.dumps(now) + "\n"))
        elif (file := run.path / INPUTS).exists():  # release 0.2.0 wrote none
            try:
                before = dict(json.loads(file.read_bytes()))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{file} is damaged ({error}): remove it to resume unchecked") from None
            for key, (name, _) in inputs.items():
                if before.get(key, now[key]) != now[key]:
                    raise ValueError(f"cannot resume {run.path}: {name} have changed since")

    if inputs:
        run.ranks.first(compare_and_write)


def checksum(items: Iterable[Any]) -> int:
    result = 0
    for item in items:
        result = zlib.crc32(ascii(item).encode(), result)
    return result
