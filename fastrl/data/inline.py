"""Rows that are given in Python. They are named by their content and kept in the run's folder."""

import datetime
import decimal
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from fastrl.data.limits import check_size
from fastrl.data.padding import without_nulls

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_NAME = re.compile(r"rows-[0-9a-f]{16}\.jsonl")


class Rows(str):
    """The name of a JSON Lines file that carries the file's content, and so need not exist.

    A config holds it like any other path. Equal rows have the same name.
    """

    content: bytes

    @classmethod
    def of(cls, content: bytes) -> Self:
        rows = cls(f"rows-{hashlib.sha256(content).hexdigest()[:16]}.jsonl")
        rows.content = content
        return rows


def as_data(data: Any) -> str:
    """A path or a name as text, or the `Rows` of a list of dicts, a `datasets.Dataset` or a DataFrame."""
    if isinstance(data, Rows):
        return data
    if isinstance(data, str | os.PathLike):
        return str(os.path.expanduser(data))
    if isinstance(data, Mapping):
        keys = ", ".join(f"{key!r:.40}" for key in list(data)[:8])
        raise ValueError(
            f"data must be rows, not a mapping of {keys}; choose a split, or give a list of dicts"
        )
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise ValueError(f"data must be a path, a name, a list of dicts or a Dataset, not {data!r:.60}")
    lines, size = [], 0
    for number, row in enumerate(_rows(data), 1):
        lines.append(_line(number, row))
        size += len(lines[-1])
        check_size("the data", size, so_far=True)
    if not lines:
        raise ValueError("the data has no rows")
    return Rows.of(b"".join(lines))


def keep(data: str | None, folder: str | os.PathLike[str]) -> None:
    """Write rows that were given in Python into a run's folder, where `recall` finds them."""
    if isinstance(data, Rows) and not (path := Path(folder, data)).exists():
        with tempfile.TemporaryDirectory(dir=folder, prefix=".rows-") as scratch:
            with open(Path(scratch, data), "wb") as file:
                file.write(data.content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)


def recall(data: str | None, folder: str | os.PathLike[str]) -> str | None:
    """The `data` of a stored config, with its rows again if `keep` wrote them into `folder`."""
    if not isinstance(data, str) or not _NAME.fullmatch(data) or not (path := Path(folder, data)).is_file():
        return data
    rows = Rows.of(path.read_bytes())
    if rows != data:
        raise ValueError(f"{path} has changed since the run stored it")
    return rows


def _rows(data: Any) -> Iterable[Any]:
    if hasattr(data, "iterrows"):  # pandas
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if not hasattr(data, "with_format"):
        return data
    if getattr(data, "format", {}).get("type") != "custom":  # a transform is part of what the user means
        data = data.with_format(None)
    return ({name: without_nulls(cell) for name, cell in row.items()} for row in data)


def _line(number: int, row: Any) -> bytes:
    if not isinstance(row, Mapping):
        raise ValueError(f"row {number} of the data must be a dict of columns, not {row!r:.60}")
    try:
        # Half a surrogate pair becomes its JSON escape, which the readers then refuse by its row.
        return json.dumps(row, ensure_ascii=False, default=_plain).encode(errors="backslashreplace") + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"row {number} of the data cannot be stored with the run as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
