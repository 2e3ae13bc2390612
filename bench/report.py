"""Rewrites the tables and plots of docs/performance.md: python -m bench.report [RESULTS [PAGE]]"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from bench import plots
from bench.targets import TARGETS, targets_of
from fastrl.bench import report, results
from fastrl.bench.results import Result
from fastrl.bench.suite import RECIPES

ROOT = Path(__file__).parents[1]


def gather(paths: list[Path]) -> Result:
    """The cases of several CPUs' files, each with its machine. Of a case in several, the newest counts."""
    files = [results.read(path) for path in paths]
    found = [(name, r | {"machine": file["machine"]}) for file in files for name, r in file["cases"].items()]
    return {"cases": dict(sorted(found, key=lambda case: case[1]["date"]))}


def setting(saved: Result) -> str:
    seen: dict[str, set[str]] = {}
    by_machine: dict[str, list[str]] = {}
    for case, result in saved["cases"].items():
        by_machine.setdefault(report.machine_line(result["machine"]), []).append(f"`{case}`")
        for name, version in result["versions"].items():
            seen.setdefault(name, set()).add(version)
    versions = ", ".join(f"{name} {' and '.join(sorted(found))}" for name, found in seen.items())
    main, *others = sorted(by_machine, key=lambda line: -len(by_machine[line]))
    exceptions = "".join(f" Instead on {line}: {', '.join(by_machine[line])}." for line in others)
    return f"Measured on {main}.{exceptions}\n\nVersions: {versions}."


def targets(saved: Result) -> str:
    rows = []
    for target in TARGETS:
        result = saved["cases"].get(target.case)
        if result and target in targets_of(target.case, result["machine"]):
            (met, text), cpu = target.judge(result), result["machine"]["cpu"]
            rows.append([f"`{target.case}`", str(target), text, "yes" if met else "**no**", cpu])
        else:
            rows.append([f"`{target.case}`", str(target), "not run", "", ""])
    return report.table(("case", "target", "measured", "met", "CPU"), rows)


def details(saved: Result, *groups: str) -> str:
    sections = [
        f"### `{name}`\n\n{result['description']}; on {result['machine']['cpu']}\n\n"
        + report.case_table(result)
        for name, recipe in RECIPES.items()
        if recipe.group in groups and (result := saved["cases"].get(name))
    ]
    return "\n\n".join(sections) or "Not run."


def growth(saved: Result) -> Iterator[list[str]]:
    for name, recipe in RECIPES.items():
        base_name = name.partition("-10x-")[0]
        if recipe.group != "scaling" or not {name, base_name} <= saved["cases"].keys():
            continue
        result, base = saved["cases"][name], saved["cases"][base_name]["contenders"]
        entries = result["contenders"]
        peers = [n for n, e in base.items() if e["role"] == "peer" and e["status"] == "ok"]
        peer = min(peers, key=lambda n: base[n]["seconds"], default=None)
        row = [f"10x {recipe.grown}" if recipe.grown else result["description"]]
        row += _cells(entries["fastrl"], base["fastrl"] if recipe.grown else {})
        row += [peer, *_cells(entries[peer], base[peer] if recipe.grown else {})] if peer else [""] * 3
        yield row


def _cells(entry: Result, base: Result) -> list[str]:
    def cell(key: str, least: float, text: str) -> str:
        return f"{text} ({report.figure(entry[key] / base[key])}x)" if base.get(key, 0) > least else text

    if entry["status"] != "ok":
        return [entry["status"], ""]
    memory = cell("peak_bytes", 2**20, report.size(entry["peak_bytes"])) if "peak_bytes" in entry else ""
    return [cell("seconds", 0, report.duration(entry["seconds"])), memory]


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

    header = ("size", "fastrl time", "fastrl memory", "fastest peer", "its time", "its memory")
    sections = {
        "setting": setting(saved),
        "targets": targets(saved),
        "models": plot("models", "Time and memory of generation and training")
        + details(saved, "generation", "training"),
        "ops": plot("ops", "Each op against its fastest peer and torch.compile") + details(saved, "ops"),
        "small": details(saved, "small"),
        "scaling": plot("scaling", "Growth of time at ten times each size")
        + report.table(header, list(growth(saved))),
    }
    options.page.write_text(rewrite(options.page.read_text(), sections))


if __name__ == "__main__":
    main()
