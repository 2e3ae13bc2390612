"""Results as Markdown tables, which also read well in a terminal."""

from collections.abc import Sequence
from typing import Any

from fastrl.bench.results import Result

HEADER = ("contender", "median", "range", "turns", "peak memory", "time / fastrl's", "share of limit", "rate")


def case_table(result: Result) -> str:
    rows, notes = [], list(result["notes"])
    for name, entry in result["contenders"].items():
        if entry["status"] != "ok":
            notes.append(f"{name}: {entry['status']}; {entry['reason'].rstrip('.')}.")
        if "seconds" in entry:
            rows.append(_row(name, entry, name == result["limit"]))
    return "\n".join([table(HEADER, rows), *([""] if notes else []), *(f"- {note}" for note in notes)])


def _row(name: str, entry: dict[str, Any], binds: bool) -> list[str]:
    samples = entry["samples"]
    low, high = (100 * (extreme / entry["seconds"] - 1) for extreme in (min(samples), max(samples)))
    rate = ""
    for resource, unit in (("bytes", "GB/s"), ("flops", "GFLOP/s")):
        if resource in entry:
            rate = f"{figure(entry[resource] / entry['seconds'] / 1e9)} {unit}"
    return [
        name + (" (disagrees)" if entry["status"] == "disagrees" else ""),
        duration(entry["seconds"]),
        f"-{abs(low):.0f}% +{high:.0f}%" if len(samples) > 1 else "",
        str(len(samples)),
        size(entry["peak_bytes"]) if "peak_bytes" in entry else "",
        f"{figure(entry['ratio'])}x" if "ratio" in entry else "",
        "the limit" if binds else f"{entry['share_of_limit']:.0%}" if "share_of_limit" in entry else "",
        rate,
    ]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def machine_line(machine: dict[str, Any]) -> str:
    line = f"{machine['cpu']}, {machine['simd']}, {machine['threads']} of {machine['cores']} threads"
    if machine["device"] != "cpu":
        line = f"{machine['device']}; {line}"
    return line + ("; smoke run, whose figures mean nothing" if machine["smoke"] else "")


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def size(count: float) -> str:
    if count < 2**20:
        return "< 1 MiB"
    return f"{figure(count / 2**30)} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
