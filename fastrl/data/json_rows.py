"""JSON and JSON Lines, told apart by content: either is often saved under the other's name."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

# Joined files leave byte-order marks between rows.
_GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield (source, row) from an array, a run of objects, or one object that wraps the rows."""
    values = list(_values(name, text))
    if len(values) == 1 and (rows := _unwrap(values[0][1])):
        return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    return iter(values)


def _values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    # One value at a time, so that each row of an array knows its line.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    start = _skip(text, 0)
    in_array = text.startswith("[", start)
    end, counted, line = start + in_array, 0, 1
    while (start := _skip(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted, source = start, f"{name}, line {line}"
        if in_array and text[start] == "]":
            in_array, end = False, start + 1
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{source}: not valid JSON: {error}") from None
        except RecursionError:
            raise ValueError(f"{source}: nested too deeply") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        yield source, value
    if in_array:
        raise ValueError(f"{name}, line {line}: the array has no closing ]; is the file cut short?")


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} appears twice")
    return record


def _unwrap(value: Any) -> list[Any] | None:
    """The rows of {"data": [row, ...]}, {column: [cell, ...]} or pandas' {column: {index: cell}}."""
    if not isinstance(value, dict) or not value:
        return None
    fields = list(value.values())
    lists = [field for field in fields if isinstance(field, list) and field]
    objects = [field for field in lists if isinstance(field[0], dict)]
    if any(
        field[0].keys() & {"role", "content"} or field[0].keys() == {"from", "value"} for field in objects
    ):
        return None  # a file of one chat
    if len(objects) == 1 and (len(lists) == 1 or len(lists) < len(fields)):
        return objects[0]
    if len(lists) == len(fields) and len({len(field) for field in lists}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    indexed = all(isinstance(field, dict) and field.keys() == fields[0].keys() for field in fields)
    if indexed and all(index.isdigit() for index in fields[0]):
        return [{column: cells[index] for column, cells in value.items()} for index in fields[0]]
    return None
