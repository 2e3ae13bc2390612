"""From the benchmark's cases: the table of preferences, and whether the targets are met."""

import math
from collections.abc import Iterator, Mapping

from gpu_jobs import Report

# The cases that decide each op's preference.
CASES = {
    "logprobs": ["logprobs", "logprobs-bfloat16", "logprobs-entropy", "logprobs-backward"],
    "linear_logprobs": ["linear-logprobs"],
    "gae": ["gae", "returns", "gae-small", "returns-small"],  # torch.compile takes only the short scans
    "ppo_loss": ["ppo-loss"],
    "value_loss": ["value-loss"],
    "sample": ["sample"],
    "append_kv": ["append-kv"],
    "paged_attention": ["paged-attention"],
}
GENERATION = "generation-standard"
SHARE_OF_COPY = 0.85
GENERATION_SPEED_UP = 5.0
RIVALS = ("torch.compile", "Liger", "FlashInfer")


def _entry(cases: Report, case: str, contender: str) -> Report:
    return dict(cases.get(case, {}).get("contenders", {}).get(contender, {}))


def _seconds(cases: Report, case: str, contender: str) -> float | None:
    entry = _entry(cases, case, contender)
    return entry.get("seconds") if entry.get("status") == "ok" else None


def fastest(cases: Report) -> dict[str, str]:
    """For each op, the backend whose times have the lower geometric mean."""

    def cost(op: str, backend: str) -> float:
        times = [_seconds(cases, case, f"fastrl {backend}") for case in CASES[op]]
        if None in times:
            raise ValueError(f"{CASES[op][times.index(None)]} has no time for {backend}")
        return math.prod(filter(None, times))

    return {op: "cuda" if cost(op, "cuda") <= cost(op, "triton") else "triton" for op in CASES}


def preferences_text(old: str, preferences: Mapping[str, str], machine: str) -> str:
    lines = [old.partition("\n")[0], f"# measured on: {machine}"]
    return "\n".join([*lines, *(f'{op} = "{backend}"' for op, backend in preferences.items()), ""])


def check(cases: Report, preferences: Mapping[str, str]) -> Iterator[Report]:
    """Judges the backend that a user gets. A target's figure is the rival's time over fastrl's."""

    def target(case: str, ours: str, rival: str, least: float) -> Report:
        report = {"case": case, "contender": ours, "against": rival, "least": least}
        mine, theirs, entry = (
            _seconds(cases, case, ours),
            _seconds(cases, case, rival),
            _entry(cases, case, rival),
        )
        if mine and theirs:
            return report | {"status": "met" if theirs / mine >= least else "missed", "figure": theirs / mine}
        if mine and entry.get("status") in ("absent", "skipped"):
            return report | {"status": entry["status"], "reason": entry["reason"]}
        return report | {"status": "unmeasured"}

    for case in ("logprobs", "logprobs-bfloat16"):
        yield target(case, f"fastrl {preferences['logprobs']}", "copy", SHARE_OF_COPY)
    for op, names in CASES.items():
        for case in names:
            rivals = [name for name in RIVALS if name == "torch.compile" or _entry(cases, case, name)]
            for rival in rivals + (["TRL"] if op == "linear_logprobs" else []):
                yield target(case, f"fastrl {preferences[op]}", rival, 1.0)
    engine = f"fastrl {preferences['paged_attention']} bfloat16"
    yield target(GENERATION, engine, "transformers bfloat16", GENERATION_SPEED_UP)
