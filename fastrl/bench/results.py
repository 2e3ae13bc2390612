"""The results file: {"machine": ..., "cases": {name: result}}."""

import json
from pathlib import Path
from statistics import median
from typing import Any

Result = dict[str, Any]


def summarize(entries: dict[str, dict[str, Any]]) -> Result:
    """Adds each contender's median, its time over fastrl's, and its share of the limit."""
    entries = {name: {k: v for k, v in entry.items() if v is not None} for name, entry in entries.items()}
    timed = {name: entry for name, entry in entries.items() if entry["samples"]}
    for entry in timed.values():
        entry["seconds"] = median(entry["samples"])
    ours = {name: entry["seconds"] for name, entry in timed.items() if entry["role"] == "fastrl"}
    base = ours.get("fastrl") or next(iter(ours.values()), None)
    limit = _binding_limit(timed)
    for entry in timed.values():
        if base:
            entry["ratio"] = entry["seconds"] / base
        if limit and entry["role"] != "limit":
            entry["share_of_limit"] = timed[limit]["seconds"] / entry["seconds"]
    return {"limit": limit, "contenders": entries}


def _binding_limit(timed: dict[str, dict[str, Any]]) -> str | None:
    """Each resource is as fast as its best probe, and the slower resource binds."""
    best = []
    for resource in ("bytes", "flops"):
        probes = [(e["seconds"], name) for name, e in timed.items() if e["role"] == "limit" and resource in e]
        best += [min(probes)] if probes else []
    return max(best)[1] if best else None


def faults(result: Result) -> list[str]:
    """What makes a result untrustworthy: a disagreement, or a failure of fastrl itself."""
    return [
        f"{name} {entry['status']}: {entry['reason']}"
        for name, entry in result["contenders"].items()
        if entry["status"] == "disagrees" or (entry["status"], entry["role"]) == ("failed", "fastrl")
    ]


def read(path: Path) -> Result:
    try:
        content = json.loads(path.read_text())
    except ValueError:
        content = None
    if not (isinstance(content, dict) and {"machine", "cases"} <= content.keys()):
        raise ValueError(f"{path} is not a results file of `fastrl bench`")
    return content


def merge(path: Path, machine: dict[str, Any], cases: dict[str, Result]) -> None:
    """Adds these cases to the file, replacing those of the same name."""
    content = read(path) if path.exists() else {"machine": machine, "cases": {}}
    for key, value in machine.items():
        if (theirs := content["machine"].get(key)) != value:
            raise ValueError(f"{path} holds results for {key} = {theirs!r}, not {value!r}: use another file")
    content["cases"] |= cases
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
    partial.replace(path)
