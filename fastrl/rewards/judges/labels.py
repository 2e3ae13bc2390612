"""Labels are the expensive part: each is kept as it is given, and none is asked for twice."""

import contextlib
import fcntl
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fastrl.rewards.answers import as_messages, same
from fastrl.rewards.judges.base import GradualJudge, Judge, Pair, checked
from fastrl.rewards.scoring import RewardError

VERSION = 1
_OPENING = b'{"version": '  # of every line that is written here


class LabelStore:
    """Labels in a JSONL file, which several processes may share; with no `path`, in memory only."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self._labels: dict[tuple[str, bytes], float | None] = {}
        self._bytes_read = self._lines_read = 0
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.refresh()
            folder = os.open(self.path.parent, os.O_RDONLY)
            with contextlib.suppress(OSError):  # not every file system can
                os.fsync(folder)
            os.close(folder)

    def __len__(self) -> int:
        return len(self._labels)

    def count(self, source: str) -> int:
        return sum(giver == source for giver, _ in self._labels)

    def has(self, source: str, pair: Pair) -> bool:
        """Identical answers tie, and need no label."""
        return same(pair.a, pair.b) or (source, pair_key(pair)[0]) in self._labels

    def get(self, source: str, pair: Pair) -> float | None:
        """The probability that `pair.a` is better, in whichever order it was asked. Raises KeyError."""
        key, swapped = pair_key(pair)
        return 0.5 if same(pair.a, pair.b) else _turned(self._labels[source, key], swapped)

    def add(self, source: str, pair: Pair, probability: float | None, left: str | None = None) -> None:
        """On return the label is on the disk. `left`, "a" or "b", is what a person saw on that side."""
        probability = checked(source, probability)
        b_won = probability is not None and probability < 0.5
        record = {
            "version": VERSION,
            "source": source,
            "prompt": pair.prompt,
            "chosen": pair.b if b_won else pair.a,
            "rejected": pair.a if b_won else pair.b,
            "probability": _turned(probability, b_won),
        }
        if left:
            record["left"] = "chosen" if (left == "b") == b_won else "rejected"
        if self.path:
            line = json.dumps(record, ensure_ascii=False, default=str) + "\n"
            with self._up_to_date(self.path) as file:
                file.write(line.encode(errors="backslashreplace"))  # which is JSON's form of a lone surrogate
                file.flush()
                os.fsync(file.fileno())
        self._keep(record)

    def refresh(self) -> None:
        """Read what other processes have added."""
        if self.path:
            with self._up_to_date(self.path):
                pass

    @contextlib.contextmanager
    def _up_to_date(self, path: Path) -> Iterator[BinaryIO]:
        """The file, locked, read to its end, and ready for another line."""
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._bytes_read)
            for line in file.readlines():
                where = f"{path}, line {self._lines_read + 1}"
                if _is_torn(line):
                    warnings.warn(f"{where} was cut off while being written, and is removed", stacklevel=2)
                    file.truncate(self._bytes_read)
                    break
                try:
                    if text := line.decode("utf-8-sig").strip():
                        self._keep(json.loads(text))
                except (ValueError, RecursionError, RewardError) as error:
                    raise ValueError(f"{where} is not a label: {error}") from error
                ending = 0 if line.endswith(b"\n") else file.write(b"\n")
                self._bytes_read += len(line) + ending
                self._lines_read += 1
            yield file

    def _keep(self, record: Any) -> None:
        for name in ("version", "source", "prompt", "chosen", "rejected", "probability"):
            if not isinstance(record, dict) or name not in record:
                raise ValueError(f"it has no {name!r}")
            if record["version"] != VERSION:
                raise ValueError(f"it has version {record['version']!r}, and this fastrl reads {VERSION}")
        source = str(record["source"])
        key, swapped = pair_key(Pair(record["prompt"], record["chosen"], record["rejected"]))
        probability = checked(source, record["probability"])
        if not same(record["chosen"], record["rejected"]):
            self._labels[source, key] = _turned(probability, swapped)


class Remembering:
    """A judge that asks `judge` only what `store` lacks. `queries` counts the pairs that it has asked."""

    def __init__(self, judge: Judge, store: LabelStore | str | os.PathLike[str] | None = None) -> None:
        self.judge, self.source = judge, judge.source
        self.store = store if isinstance(store, LabelStore) else LabelStore(store)
        self.queries = 0

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        self.store.refresh()
        new: dict[bytes, Pair] = {}
        for pair in pairs:
            if not self.store.has(self.source, pair):
                new.setdefault(pair_key(pair)[0], pair)
        if new:
            self._ask(list(new.values()))
        return [self.store.get(self.source, pair) for pair in pairs]

    def _ask(self, pairs: list[Pair]) -> None:
        def give(index: int, probability: float | None, left: str | None = None) -> None:
            self.store.add(self.source, pairs[index], probability, left)
            self.queries += 1

        if isinstance(self.judge, GradualJudge):
            self.judge.label(pairs, give)
            return
        labels = self.judge.compare(pairs)
        if len(labels) != len(pairs):
            raise RewardError(f"judge {self.source} returned {len(labels)} labels for {len(pairs)} pairs")
        for index, probability in enumerate(labels):
            give(index, probability)


def pair_key(pair: Pair) -> tuple[bytes, bool]:
    """A key that is the same for both orders, and whether this is the second of them."""
    parts = (
        as_messages(pair.prompt, "user"),
        as_messages(pair.a, "assistant"),
        as_messages(pair.b, "assistant"),
    )
    prompt, a, b = (json.dumps(part, sort_keys=True, default=str) for part in parts)
    return hashlib.sha256((prompt + min(a, b) + max(a, b)).encode()).digest(), a > b


def _turned(probability: float | None, swap: bool) -> float | None:
    return 1 - probability if swap and probability is not None else probability


def _is_torn(line: bytes) -> bool:
    """Only the start of one of our own lines is ever removed; a power cut may leave zeros after it."""
    if line.endswith(b"\n") or not _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
