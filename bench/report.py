"""Rewrites the tables and plots of docs/performance.md: python -m bench.report [RESULTS [PAGE]]"""

import argparse
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench import families, plots, steps
from bench.targets import ENGINES, TARGETS, TRL
from fastrl.bench import report, results
from fastrl.bench.results import Result

ROOT = Path(__file__).parents[1]


class Row(NamedTuple):
    label: str
    case: str
    rivals: Sequence[str] = TRL
    subject: str = "fastrl"


RELEASE, TRANSFORMERS = (steps.RELEASE,), ("transformers",)
TRAINING = [
    Row("GSM8K: 4 x 8 answers of up to 256 tokens, LoRA and a KL term, in bfloat16", "gsm8k"),
    Row("The same in float32", "gsm8k", subject=steps.WIDE),
    Row("The usual TRL script with one import changed, with peft", "grpo-peft"),
    Row("The same without peft", "grpo-full"),
    Row("2 prompts of 4,096 tokens x 8 x 64, in bfloat16", "long-prompts"),
    Row("The standard step in bfloat16", "bfloat16"),
    Row("The same", "bfloat16", RELEASE),
    Row("The standard step in float32", "training-standard"),
    Row("The same", "standard", RELEASE),
    Row("The same with `--kept-gib 0`", "standard", RELEASE, steps.NOTHING_KEPT),
    Row("Prompts of 512 tokens, in float32", "training-512"),
    Row("LoRA on Granite 3.1 1B, a mixture of experts†", "lora-granite"),
    Row("LoRA on Qwen3.5-0.8B's shape†", "lora-qwen3.5"),
    Row("LoRA on GPT-2, through transformers†", "lora-fallback"),
    Row("GPT-2 in full, through transformers†", "full-fallback"),
    Row("A DPO step", "dpo"),
]
GENERATION = [
    Row("The standard workload", "generation-standard", TRANSFORMERS),
    Row("The same", "generation-standard", ENGINES),
    Row("The same in bfloat16", "generation-standard", ("fastrl",), "fastrl bfloat16"),
    Row("The same in int8", "generation-standard", ("fastrl",), "fastrl int8"),
    Row("Prompts of 512 tokens", "generation-512", ENGINES),
    Row("Granite 3.1 1B", "generation-granite", TRANSFORMERS),
    Row("Qwen3.5-0.8B's shape", "generation-qwen3.5", TRANSFORMERS),
    Row("GPT-2, through transformers", "generation-fallback", TRANSFORMERS),
    Row("32 episodes of 6 turns", "episodes", ("transformers with its cache",)),
    Row("The same, played by an OpenAI agent", "agent-episodes", ("as an Env",)),
    Row("`fastrl serve` with 32 clients", "serve", ("Engine.generate",)),
    Row("The same, streamed", "serve", ("Engine.generate",), "fastrl streamed"),
]


def gather(paths: list[Path]) -> Result:
    """All `runs` of several CPUs' files, each with its machine, and as `cases` the newest run of each."""
    files = [results.read(path) for path in paths]
    found = [(name, r | {"machine": file["machine"]}) for file in files for name, r in file["cases"].items()]
    return {"runs": found, "cases": dict(sorted(found, key=lambda case: case[1]["date"]))}


def letters(saved: Result) -> dict[str, str]:
    """A letter for each machine, which the tables use."""
    lines = sorted({report.machine_line(result["machine"]) for _, result in saved["runs"]})
    return dict(zip(lines, string.ascii_uppercase, strict=False))


def setting(saved: Result) -> str:
    seen: dict[str, set[str]] = {}
    for _, result in saved["runs"]:
        for name, version in result.get("versions", {}).items():
            seen.setdefault(name, set()).add(version)
    seen.pop("fastrl", None)
    versions = ", ".join(f"{name} {' and '.join(sorted(found))}" for name, found in seen.items())
    machines = "".join(f"- CPU {letter}: {line}.\n" for line, letter in letters(saved).items())
    return f"{machines}- Versions: {versions}."


def runs_of(saved: Result, case: str) -> list[tuple[str, Result]]:
    """Each with its machine's letter."""
    cpus = letters(saved)
    found = [(cpus[report.machine_line(r["machine"])], r) for name, r in saved["runs"] if name == case]
    return sorted(found, key=lambda run: run[0])


def figures(result: Result, row: Row) -> list[str] | None:
    """The subject beside the fastest of the rivals that agreed with it."""
    entries = {name: entry for name, entry in result["contenders"].items() if entry["status"] == "ok"}
    peers = [name for name in entries if name.partition(",")[0] in row.rivals]
    if row.subject not in entries or not peers:
        return None
    peer = min(peers, key=lambda name: entries[name]["seconds"])
    ours, theirs = entries[row.subject], entries[peer]
    memory = " / ".join(report.size(x["peak_bytes"]) for x in (ours, theirs) if "peak_bytes" in x)
    share = ours.get("share_of_limit") if row.subject == "fastrl" else None
    ratio = f"**{report.figure(theirs['seconds'] / ours['seconds'])}x** {peer}"
    return [report.duration(ours["seconds"]), ratio, memory, f"{share:.0%}" if share else ""]


def comparison(saved: Result, rows: Sequence[Row]) -> str:
    """Each job on every CPU that has run it."""
    lines = []
    for row in rows:
        found = [[cpu, *shown] for cpu, result in runs_of(saved, row.case) if (shown := figures(result, row))]
        lines += [["" if index else row.label, *line] for index, line in enumerate(found)]
    header = ("job", "CPU", "fastrl", "speed", "peak memory, ours / theirs", "of the limit")
    return report.table(header, lines)


def missed(saved: Result) -> str:
    """The targets that were missed on any CPU, and those that were not tried."""
    rows, met = [], 0
    for target in [*steps.TARGETS, *families.TARGETS, *TARGETS]:
        verdicts = {cpu: target.judge(result) for cpu, result in runs_of(saved, target.case)}
        measured = {cpu: verdict for cpu, verdict in verdicts.items() if verdict.measured} or verdicts
        if measured and all(verdict.met for verdict in measured.values()):
            met += 1
        else:
            text = "; ".join(f"{cpu}: {verdict.text}" for cpu, verdict in measured.items())
            rows.append([f"`{target.case}`", str(target), text or "not run"])
    return f"{met} targets are met wherever they were measured, and these are not:\n\n" + report.table(
        ("case", "target", "measured"), rows
    )


def rewrite(page: str, sections: dict[str, str]) -> str:
    for name, text in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        if not (found := re.search(f"{start}.*?{end}", page, re.DOTALL)):
            raise ValueError(f"the page lacks {start} ... {end}")
        page = f"{page[: found.start()]}{start}\n{text}\n{end}{page[found.end() :]}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="by default, bench/results/cpu*.json")
    parser.add_argument("page", nargs="?", type=Path, default=ROOT / "docs/performance.md")
    options = parser.parse_args()
    paths = [options.results] if options.results else sorted(ROOT.glob("bench/results/cpu*.json"))
    saved, folder = gather(paths), options.page.parent / "plots"
    folder.mkdir(exist_ok=True)

    def plot(name: str, caption: str) -> str:
        drawn = getattr(plots, name)(saved["cases"], folder / f"{name}.png")
        return f"![{caption}](plots/{name}.png)\n\n" if drawn else ""

    sections = {
        "setting": setting(saved),
        "training": comparison(saved, TRAINING),
        "generation": comparison(saved, GENERATION),
        "plots": plot("ops", "Each op against its fastest peer and torch.compile")
        + plot("scaling", "Growth of time at ten times each size"),
        "targets": missed(saved),
    }
    options.page.write_text(rewrite(options.page.read_text(), sections))


if __name__ == "__main__":
    main()
