"""Data files as rows that remember where they stood."""

import codecs
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastrl.envs.data.delimited import delimited_rows, find_header
from fastrl.envs.data.json_rows import json_rows

MAX_BYTES = 2**30
MAX_COLUMNS = 256  # absent cells are filled in, so rows with keys of their own would take quadratic space
MAX_DEPTH = 32


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[tuple[str, dict[str, Any]]]  # ("train.csv, line 7", cells); a row may lack some columns
    delimiter: str | None = None  # of a CSV or TSV file, whose cells are all text


def read_table(path: Path, is_heading: Callable[[str], bool]) -> Table:
    """Read a file by its extension. `is_heading` tells a CSV header from a title above it."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise ValueError(f"{path}: no such file")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file in it")
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise ValueError(f"{path.name}: unknown format; save it as .jsonl, .json, .csv, .tsv or .parquet")
    try:
        check_size(path, path.stat().st_size)
        if suffix == ".parquet":
            return _collect(path.name, _parquet_rows(path))
        text = decode(path.name, path.read_bytes())
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror or error}") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
    if suffix in (".csv", ".tsv"):
        delimiter, start = find_header(text, is_heading)
        return _collect(path.name, delimited_rows(path.name, text, delimiter, start), delimiter)
    return _collect(path.name, json_rows(path.name, text))


def check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise ValueError(
            f"{path.name} holds {size_bytes:,} bytes and the limit is {MAX_BYTES:,}; train on a part of it"
        )


def decode(name: str, data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ValueError(f"{name} is not text: it is a workbook, an archive or Parquet under another name")
    encoding = "utf-8"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Any well-formed multi-byte character marks the file as damaged UTF-8, which cp1252 would garble.
        if encoding != "utf-8" or not data.decode("utf-8", "ignore").isascii():
            line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
            raise ValueError(
                f"{name}, line {line}: not valid {encoding.upper()}; save the file as UTF-8"
            ) from None
    warnings.warn(f"{name} is not UTF-8, so it is read as Windows-1252", stacklevel=2)
    return data.decode("cp1252", "replace")


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups))
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path.name}, row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError, OverflowError) as error:
        raise ValueError(f"{path.name}: not a readable Parquet file: {error}") from error


def _collect(name: str, records: Iterable[tuple[str, Any]], delimiter: str | None = None) -> Table:
    columns: dict[str, None] = {}
    rows = []
    for source, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"{source}: a row must be an object with named fields, not {record!r:.60}")
        check_depth(source, record)
        cells = {key.strip(): value for key, value in record.items()}
        if len(cells) < len(record):
            raise ValueError(f"{source}: two column names differ only in the spaces around them")
        columns.update(dict.fromkeys(cells))
        if len(columns) > MAX_COLUMNS:
            raise ValueError(f"{source}: more than {MAX_COLUMNS} columns")
        if any(value is not None for value in cells.values()):
            rows.append((source, cells))
    if not rows:
        raise ValueError(f"{name} has no data rows")
    return Table(list(columns), rows, delimiter)


def check_depth(source: str, value: Any) -> None:
    """Refuse nesting that would overflow the stack of whatever copies or prints it later."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (c for node in level for c in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
        if not level:
            return
    raise ValueError(f"{source}: nested more than {MAX_DEPTH} levels deep")
