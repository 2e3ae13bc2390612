"""Reads JSONL logs that may be huge, damaged, or still being written."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_LINE_BYTES = 16 << 20


def lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its offset. One past the limit comes back empty."""
    if not path.is_file():
        return
    with open(path, "rb", buffering=1 << 18) as file:
        file.seek(start)
        while line := file.readline(MAX_LINE_BYTES):
            size = len(line)
            if size == MAX_LINE_BYTES:
                while line and not line.endswith(b"\n"):
                    line = file.readline(MAX_LINE_BYTES)
                    size += len(line)
                line = b""
            if not line.isspace():
                yield start, line
            start += size


def record(line: bytes) -> dict[str, Any] | None:
    """None unless the line is an object with a step."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and number(value.get("step")) is not None else None


def number(value: Any) -> float | None:
    """None for anything that cannot be drawn, or summed without overflow."""
    return value + 0 if isinstance(value, int | float) and abs(value) < 1e200 else None
