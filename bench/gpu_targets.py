"""From the stages' figures: the table of preferences, and whether the targets are met."""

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
COPY_CASES = ("logprobs", "logprobs-bfloat16")
SHARE_OF_COPY = 0.85
STEP_SPEED_UP = {"transformers": 5.0, "TRL": 2.0}  # TRL counts only with vLLM
MOST_OVER_READ = 1.5
LEAST_REPLAYED = 0.95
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


def check(stages: Report, preferences: Mapping[str, str]) -> Iterator[Report]:
    """Judges the stages that ran. Each figure is a ratio in which more is better."""
    for stage in ("steps", "fits"):
        yield from _steps(stages.get(stage, {}).get("figures", {}))
    yield from _decode(stages.get("decode", {}).get("figures", {}))
    if stage := next((name for name in ("benchmarks", "logprobs") if name in stages), ""):
        yield from _ops(stages[stage]["cases"], preferences, every=stage == "benchmarks")


def _target(case: str, against: str, least: float, figure: float | None) -> Report:
    report = {"case": case, "against": against, "least": least}
    if figure is None:
        return report | {"status": "unmeasured"}
    return report | {"status": "met" if figure >= least else "missed", "figure": figure}


def _steps(figures: Report) -> Iterator[Report]:
    for job in (name.removeprefix("fastrl:") for name in figures if name.startswith("fastrl:")):
        ours = figures[f"fastrl:{job}"]
        if "peak_gib" in ours:
            yield _target(f"{job} peak memory", "the plan", 1 / 1.1, ours["planned_gib"] / ours["peak_gib"])
        rival = "TRL" if figures.get(f"TRL:{job}", {}).get("with_vllm") else "transformers"
        if theirs := figures.get(f"{rival}:{job}"):
            yield _target(f"{job} step", rival, STEP_SPEED_UP[rival], theirs["seconds"] / ours["seconds"])


def _decode(figures: Report) -> Iterator[Report]:
    for name, report in figures.items():
        if "over_read" in report:
            yield _target(name, "reading its bytes", 1 / MOST_OVER_READ, 1 / report["over_read"])
        elif "replays" in report:
            replayed = sum(report["replays"]) / sum(report["steps"])
            yield _target(name, "a replay in every step", LEAST_REPLAYED, replayed)


def _ops(cases: Report, preferences: Mapping[str, str], every: bool) -> Iterator[Report]:
    """Judges the backend that a user gets, by the rival's time over its own."""

    def target(case: str, ours: str, rival: str, least: float) -> Report:
        mine, theirs = (_seconds(cases, case, name) for name in (ours, rival))
        report = _target(case, rival, least, theirs / mine if mine and theirs else None) | {"contender": ours}
        entry = _entry(cases, case, rival)
        if mine and entry.get("status") in ("absent", "skipped"):
            return report | {"status": entry["status"], "reason": entry["reason"]}
        return report

    for case in COPY_CASES:
        yield target(case, f"fastrl {preferences['logprobs']}", "copy", SHARE_OF_COPY)
    if not every:
        return
    for op, names in CASES.items():
        for case in names:
            rivals = [name for name in RIVALS if name == "torch.compile" or _entry(cases, case, name)]
            for rival in rivals + (["TRL"] if op == "linear_logprobs" else []):
                yield target(case, f"fastrl {preferences[op]}", rival, 1.0)
    engine = f"fastrl {preferences['paged_attention']} bfloat16"
    yield target(GENERATION, engine, "transformers bfloat16", GENERATION_SPEED_UP)
