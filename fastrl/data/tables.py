"""Files and data sets as rows that remember where they stood."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastrl.data import hub
from fastrl.data.delimited import delimited_rows, find_header
from fastrl.data.inline import Data, Rows, as_data
from fastrl.data.json_rows import json_rows
from fastrl.data.limits import MAX_COLUMNS, check_depth, check_size

Cells = dict[str, Any]
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_PARQUET_BATCH_ROWS = 128


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[tuple[str, Cells]]  # ("train.csv, line 7", cells); a row may lack some columns
    delimiter: str | None = None  # of a CSV or TSV file, whose cells are all text
    from_arrow: bool = False  # and so its nested objects are padded with nulls

    def column(self, name: str) -> list[Any]:
        return [cells.get(name) for _, cells in self.rows]

    def with_column(self, name: str, values: Iterable[Any]) -> "Table":
        rows = [(source, cells | {name: v}) for (source, cells), v in zip(self.rows, values, strict=True)]
        return replace(self, rows=rows)


def read_table(data: Data, is_heading: Callable[[str], bool]) -> Table:
    """Read rows, a data set, or a file by its extension. `is_heading` tells a CSV header from a title."""
    data = as_data(data)
    if isinstance(data, Rows):
        lines = enumerate(data.content.splitlines(), 1)
        return _collect(data[:], ((f"{data}, line {number}", json.loads(line)) for number, line in lines))
    if hub.names_a_data_set(data):
        rows = ((f"{data}, row {number}", row) for number, row in enumerate(hub.load_split(data), 1))
        return replace(_collect(data, rows), from_arrow=True)
    path = Path(data)
    suffix = path.suffix.lower()
    if not path.exists():
        hint = "" if suffix in _SUFFIXES else "; a data set on the hub is named with its split, as NAME:SPLIT"
        raise ValueError(f"{path}: no such file{hint}")
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path.name}: unknown format; save it as .jsonl, .json, .csv, .tsv or .parquet")
    try:
        if suffix == ".parquet":
            return replace(_collect(path.name, _parquet_rows(path)), from_arrow=True)
        text = read_text(path)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror or error}") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and not text.lstrip("[ \t\n").startswith("{")):
        delimiter, start = find_header(text, is_heading)
        table = _collect(path.name, delimited_rows(path.name, text, delimiter, start))
        return replace(table, delimiter=delimiter)
    return _collect(path.name, json_rows(path.name, text))


def read_text(path: Path, name: str | None = None) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or, with a warning, Windows-1252."""
    from bs4 import UnicodeDammit

    name = name or path.name
    check_size(name, path.stat().st_size)
    data = path.read_bytes()
    if not data:
        return ""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ValueError(f"{name} is not text: it is a workbook, an archive or Parquet under another name")
    # The encodings are tried in this order. Statistical detectors take some valid UTF-8 for something else.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"])
    encoding = "" if decoded.contains_replacement_characters else str(decoded.original_encoding)
    # One well-formed multi-byte character shows the file to be damaged UTF-8, which Windows-1252 garbles.
    if encoding == "windows-1252" and b"\0" not in data and data.decode("utf-8", "ignore").isascii():
        warnings.warn(f"{name} is not UTF-8, so it is read as Windows-1252", stacklevel=2)
    elif not encoding.startswith("utf"):
        raise ValueError(_undecodable(name, data))
    return str(decoded.unicode_markup).lstrip("\ufeff")


def _undecodable(name: str, data: bytes) -> str:
    encoding = json.detect_encoding(data)
    line = data.decode(encoding, "replace").partition("\ufffd")[0].count("\n") + 1
    return f"{name}, line {line}: not valid {encoding.removesuffix('-sig').upper()}; save the file as UTF-8"


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # The stored sizes count a repeated value once, so the file is also measured as it unpacks.
            groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
            check_size(path.name, sum(group.total_byte_size for group in groups))
            size = 8 * file.metadata.num_rows
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                size += sum(map(_unpacked_bytes, batch.columns))
                check_size(path.name, size, so_far=True)
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path.name}, row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError, OverflowError) as error:
        raise ValueError(f"{path.name}: not a readable Parquet file: {error}") from error


def _unpacked_bytes(array: Any) -> int:
    if hasattr(array, "dictionary_decode"):
        return _unpacked_bytes(array.dictionary_decode())
    if array.type.num_fields and hasattr(array, "flatten"):  # a list has one child, and a struct several
        children = array.values if hasattr(array, "keys") else array.flatten()
        return 4 * len(array) + sum(
            map(_unpacked_bytes, children if isinstance(children, list) else [children])
        )
    return int(array.nbytes)


def _collect(name: str, records: Iterable[tuple[str, Any]]) -> Table:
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
    return Table(name, list(columns), rows)
