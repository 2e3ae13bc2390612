"""Build, test and time fastrl on this machine's GPU, with no network and no install. See docs/gpu.md."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import gpu_targets
import gpu_tests
from gpu_jobs import ROOT, Job, Report, Workspace, run, worst

PREFERENCES = ROOT / "fastrl/ops/backends/preferences.toml"
WORK = ROOT / "build/gpu"
NEEDED = ("torch", "triton", "transformers", "pybind11", "ninja", "pytest")
# The seconds kept for each stage. A stage may also use what those before it left.
FIRST = {"build": 70, "training": 40, "steps": 200, "decode": 70, "logprobs": 40, "conformance": 180}
SECONDS = FIRST | {"fits": 240, "sanitizer": 60, "benchmarks": 220}
SHAPES = ("Qwen3-0.6B", "Qwen3-1.7B")
FITS = ("Qwen3-0.6B-in-24GiB", "Qwen2.5-7B-LoRA-in-24GiB", "Qwen2.5-3B-in-80GiB")


def build(workspace: Workspace, deadline: float) -> Report:
    """A copy of the packages with fresh native modules. The object files stay for the next run."""
    stale = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "fastrl", workspace.site / "fastrl", ignore=stale)
    shutil.copytree(ROOT / "kernels/triton", workspace.site / "fastrl_triton", ignore=stale)
    shutil.copy(ROOT / "bench/gpu_plugin.py", workspace.site)
    # Run from elsewhere, setup.py does not see pyproject.toml, which setuptools before 77 rejects.
    folders = [f"--build-lib={workspace.site}", f"--build-temp={WORK / str(sys.implementation.cache_tag)}"]
    job = Job("build", [sys.executable, ROOT / "setup.py", "build_ext", *folders])
    run(workspace, [job], deadline)
    return job.report() | {"architectures": workspace.environment["FASTRL_CUDA_ARCHS"]}


def script(workspace: Workspace, deadline: float, name: str, file: str, *arguments: str) -> Report:
    """Runs one of the scripts beside this file. What it had measured by the deadline is kept."""
    out, device = workspace.logs / f"{name}.json", "cpu" if workspace.dry else "cuda"
    job = Job(name, [sys.executable, ROOT / "bench" / file, device, out, *arguments])
    run(workspace, [job], deadline)
    return job.report() | {"figures": json.loads(out.read_text()) if out.exists() else {}}


def training(workspace: Workspace, deadline: float) -> Report:
    return script(workspace, deadline, "training", "gpu_train.py")


def steps(workspace: Workspace, deadline: float) -> Report:
    shapes = ["toy"] if workspace.dry else SHAPES
    turns = [f"{player}:{shape}" for player in ("fastrl", "transformers", "TRL") for shape in shapes]
    return script(workspace, deadline, "steps", "gpu_steps.py", *turns)


def fits(workspace: Workspace, deadline: float) -> Report:
    jobs = ["toy-LoRA"] if workspace.dry else FITS
    return script(workspace, deadline, "fits", "gpu_steps.py", *(f"fastrl:{job}" for job in jobs))


def decode(workspace: Workspace, deadline: float) -> Report:
    return script(workspace, deadline, "decode", "gpu_decode.py", *(["toy"] if workspace.dry else SHAPES))


def _bench(workspace: Workspace, *without: str) -> list[str]:
    if workspace.dry:
        without = (
            *gpu_targets.RIVALS,
            "TRL",
            "TorchRL",
            "verl",
            "llama.cpp",
            "CTranslate2",
            "vLLM",
            "fastrl int8",
        )
    size = "--smoke" if workspace.dry else "--device=cuda"
    return [
        sys.executable,
        "-m",
        "fastrl",
        "bench",
        "--random-model",
        size,
        *(f"--without={x}" for x in without),
    ]


def logprobs(workspace: Workspace, deadline: float) -> Report:
    out = workspace.logs / "logprobs.json"
    job = Job("logprobs", [*_bench(workspace, "torch.compile"), f"--out={out}", *gpu_targets.COPY_CASES])
    run(workspace, [job], deadline)
    return job.report() | {"cases": json.loads(out.read_text())["cases"] if out.exists() else {}}


def benchmarks(workspace: Workspace, deadline: float) -> Report:
    out, ops = workspace.logs / "benchmarks.json", [x for cases in gpu_targets.CASES.values() for x in cases]
    bench = _bench(workspace)
    # These only fill the compilers' caches, side by side; the timed runs then have the GPU to themselves.
    compiling = [
        Job(f"compile-{case}", [*bench, "--rounds=1", case]) for case in ops[: 1 if workspace.dry else None]
    ]
    run(workspace, compiling, (2 * time.monotonic() + deadline) / 3, workspace.workers)
    parts = {"ops": ops, "generation": [gpu_targets.GENERATION]}
    jobs = [Job(f"bench-{name}", [*bench, f"--out={out}", *cases]) for name, cases in parts.items()]
    run(workspace, jobs, deadline)
    return {
        "status": worst([job.status for job in jobs]),
        "jobs": {job.name: job.report() for job in jobs if job.status != "passed"},
        "cases": json.loads(out.read_text())["cases"] if out.exists() else {},
    }


STAGES = {
    "build": build,
    "training": training,
    "steps": steps,
    "decode": decode,
    "logprobs": logprobs,
    "conformance": gpu_tests.conformance,
    "fits": fits,
    "sanitizer": gpu_tests.sanitizer,
    "benchmarks": benchmarks,
}


def describe(dry: bool) -> Report:
    try:
        versions = {name: metadata.version(name) for name in NEEDED}
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed; this command needs {', '.join(NEEDED)}")
    machine = {"python": platform.python_version(), **versions, "cores": len(os.sched_getaffinity(0))}
    if dry:
        return machine | {"gpu": None}
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU, so nothing was run. --dry-run tries each stage on the CPU.")
    gpu = torch.cuda.get_device_properties(0)
    return machine | {"gpu": gpu.name, "sm": 10 * gpu.major + gpu.minor, "gib": gpu.total_memory >> 30}


def open_workspace(machine: Report) -> Workspace:
    site, dry = WORK / "site", machine["gpu"] is None
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    logs = Path(tempfile.mkdtemp(prefix=time.strftime("logs-%Y%m%d-%H%M%S-"), dir=WORK))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": str(int(dry)),
        "FASTRL_CUDA_ARCHS": os.getenv("FASTRL_CUDA_ARCHS", "none") if dry else str(machine["sm"]),
        "FASTRL_TRACEBACK": "1",
    }
    if dry:
        return Workspace(site, logs, environment | {"CUDA_VISIBLE_DEVICES": ""}, machine["cores"], dry)
    # The largest tests take several GiB each.
    return Workspace(site, logs, environment, max(1, min(machine["cores"], machine["gib"] // 5)), dry)


def judge(results: Report, write_preferences: bool) -> list[str]:
    """Adds the targets and preferences to the results, and returns every failure."""
    stages, machine = results["stages"], results["machine"]
    failures = [
        f"{name}: {x['status']}" for name, x in stages.items() if x["status"] in ("failed", "timeout")
    ]
    if write_preferences:
        try:
            if failures:
                raise ValueError("a stage did not pass")
            origin = f"{machine['gpu']}, torch {machine['torch']}, triton {machine['triton']}"
            fastest = gpu_targets.fastest(stages["benchmarks"]["cases"])
            PREFERENCES.write_text(gpu_targets.preferences_text(PREFERENCES.read_text(), fastest, origin))
        except ValueError as error:
            failures.append(f"the preferences were not written: {error}")
    results["preferences"] = tomllib.loads(PREFERENCES.read_text())
    results["targets"] = list(gpu_targets.check(stages, results["preferences"]))
    results["targets_apply"] = any(card in (machine["gpu"] or "") for card in ("H100", "H200"))
    return failures + [
        f"target {x['status']}: {x['case']} against {x['against']}"
        + (f", {x['figure']:.2f}x where {x['least']:.2f}x is wanted" if "figure" in x else "")
        for x in results["targets"]
        if results["targets_apply"] and x["status"] in ("missed", "unmeasured")
    ]


def save(results: Report, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def parse(args: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=WORK / "results.json", metavar="FILE", help="written after each stage")
    add("--write-preferences", action="store_true", help="rewrite preferences.toml from the measured times")
    add("--dry-run", action="store_true", help="each stage on the CPU at smoke size; it measures nothing")
    add("--only", nargs="+", choices=STAGES, default=list(FIRST), help="the build and just these stages")
    add("--minutes", type=float, default=10, help="the time limit of the whole run; 10 by default")
    options = parser.parse_args(args)
    if options.write_preferences and (options.dry_run or "benchmarks" not in options.only):
        parser.error("--write-preferences needs the benchmarks, measured on a GPU")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    return options


def main(args: Sequence[str] | None = None) -> int:
    begun, options = time.monotonic(), parse(args)
    names = [name for name in STAGES if name == "build" or name in options.only]
    scale = 60 * options.minutes / sum(SECONDS[name] for name in names)
    results: Report = {
        "status": "unfinished",
        "measurement": not options.dry_run,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": describe(options.dry_run),
        "stages": {},
    }
    print(results["machine"]["gpu"] or "A dry run on the CPU: nothing here is a measurement.", flush=True)
    workspace = open_workspace(results["machine"])
    try:
        save(results, options.out)
    except OSError as error:
        sys.exit(f"cannot write {options.out}: {error}")
    for index, name in enumerate(names):
        start, kept = time.monotonic(), sum(SECONDS[later] for later in names[index + 1 :])
        # The stages' shares are for a GPU's machine, so a dry run has only the limit of the whole.
        deadline = begun + 60 * options.minutes - (0 if options.dry_run else scale * kept)
        report = results["stages"][name] = STAGES[name](workspace, deadline)
        report |= {"seconds": round(time.monotonic() - start, 1), "limit": round(deadline - start, 1)}
        for path in (options.out, workspace.logs / "results.json"):
            save(results, path)
        details = [report.get("reason"), "counts" in report and json.dumps(report["counts"])]
        print(f"{name:12}{report['status']:8}{report['seconds']:6.1f} s", *filter(None, details), flush=True)

    failures = judge(results, options.write_preferences)
    for path in (options.out, workspace.logs / "results.json"):
        save(results | {"status": "failed" if failures else "passed", "failures": failures}, path)
    for x in results["targets"] if results["measurement"] else ():
        print(
            f"{x['status']:11}{x['case']} against {x['against']}",
            f"{x['figure']:.2f}x" if "figure" in x else "",
        )
    print(*failures, f"Results: {options.out}", f"Logs: {workspace.logs}", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
