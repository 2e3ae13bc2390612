"""Chooses the episodes that a page shows, from a log of any size."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fastrl.report import logs

BYTES_PER_EPISODE = 10_000  # of log, on average: a run of longer episodes shows fewer
PER_STEP = 32  # as many as this of a step, before more steps are taken
LOST = 10  # lost episodes are rare and telling, so the first few are shown whatever their step

_STEP = re.compile(rb'\{"step": (\d{1,15}),')


class Line(NamedTuple):
    offset: int
    size: int
    reward: float | None


@dataclass
class Stretch:
    """The lines of one step."""

    offset: int
    count: int = 0


class Sample(NamedTuple):
    episodes: list[dict[str, Any]]
    total: int
    unreadable: int


def sample(path: Path, limit: int) -> Sample:
    """Takes all that fit, or else the best, the worst and the first episodes of evenly spaced steps."""
    stretches, lost, size, unreadable = _index(path)
    total, budget = sum(stretch.count for stretch in stretches), limit * BYTES_PER_EPISODE
    if total <= limit and size <= budget:
        offsets = [line.offset for stretch in stretches for line in _lines(path, stretch)]
    else:
        lost = _fitting(lost, limit // 10, budget // 10)
        room = max(min(limit - len(lost), budget * total // size), min(limit, 2))
        count = min(len(stretches), room, max(room // min(PER_STEP, total // len(stretches)), 5))
        offsets = [line.offset for line in lost]
        for back in range(count):  # from the end, so that a single step is the last
            stretch = stretches[-1 - round(back * (len(stretches) - 1) / max(count - 1, 1))]
            chosen = _fitting(_extremes_first(_lines(path, stretch)), room // count, budget // count)
            offsets += [line.offset for line in chosen]
    found = [logs.record(next(logs.lines(path, offset), (0, b""))[1]) for offset in sorted(set(offsets))]
    return Sample([episode for episode in found if episode], total, unreadable + found.count(None))


def _index(path: Path) -> tuple[list[Stretch], list[Line], int, int]:
    """Makes one pass that parses next to nothing."""
    stretches: list[Stretch] = []
    lost: list[Line] = []
    last_step, size, unreadable = None, 0, 0
    for offset, line in logs.lines(path):
        if (step := _step(line)) is None:
            unreadable += 1
            continue
        if step != last_step:
            stretches.append(Stretch(offset))
        stretches[-1].count += 1
        last_step, size = step, size + len(line)
        if len(lost) < LOST and line.find(b'"error": "', 0, 1000) > 0:
            lost.append(Line(offset, len(line), None))
    return stretches, lost, size, unreadable


def _step(line: bytes) -> float | None:
    if line.endswith(b"}\n") and (match := _STEP.match(line)):
        return int(match[1])
    return (logs.record(line) or {}).get("step")


def _lines(path: Path, stretch: Stretch) -> list[Line]:
    counted = (found for found in logs.lines(path, stretch.offset) if _step(found[1]) is not None)
    return [
        Line(offset, len(line), logs.number((logs.record(line) or {}).get("reward")))
        for offset, line in itertools.islice(counted, stretch.count)
    ]


def _extremes_first(lines: list[Line]) -> list[Line]:
    scored = [line for line in lines if line.reward is not None]
    extremes = [pick(scored, key=lambda line: line.reward or 0) for pick in (max, min)] if scored else []
    return list(dict.fromkeys(extremes + lines))


def _fitting(lines: list[Line], count: int, size: int) -> list[Line]:
    """The first is taken whatever its size."""
    before = itertools.accumulate((line.size for line in lines), initial=0)
    return [
        line
        for line, used in zip(lines[:count], before, strict=False)
        if not used or used + line.size <= size
    ]
