"""Arrow gives each object in a column the keys of all the others, as nulls. This takes them out again."""

from collections import defaultdict
from typing import Any


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_padded(column: list[Any]) -> bool:
    """Whether a column of JSON or CSV was exported from Arrow, so that its nulls are not the author's.

    In such a column all objects at one place have the same keys, and some key is null in only some of them.
    """
    places, is_filled = [column], False
    while places:
        values = places.pop()
        if items := [item for value in values if isinstance(value, list) for item in value]:
            places.append(items)
        objects = [value for value in values if isinstance(value, dict)]
        by_key: dict[Any, list[Any]] = defaultdict(list)
        for record in objects:
            if record.keys() != objects[0].keys():
                return False
            for key, item in record.items():
                by_key[key].append(item)
        is_filled = is_filled or any(0 < cells.count(None) < len(cells) for cells in by_key.values())
        places += by_key.values()
    return is_filled
