"""The stages that run tests: the conformance suite, and part of it under compute-sanitizer."""

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_jobs import ROOT, Job, Report, Workspace, run, worst

BACKENDS = ("cuda", "triton")
NO_TESTS = 5  # pytest's exit code
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
# Triton compiles each variant of a kernel on one core, so the files with the most are split.
PARTS = {
    "test_logprobs": 3,
    "test_ppo_loss": 3,
    "test_sample": 3,
    "test_linear_logprobs": 4,
    "test_tree_attention": 3,
    "test_gpu_runner": 2,
    "test_families": 6,
    "test_paged_attention": 2,
}


class Tests(NamedTuple):
    file: Path
    backend: str
    part: str = "0/1"


def suite() -> list[Tests]:
    """A process for each file and backend, since one illegal access spoils every later CUDA call."""
    tests = ROOT / "tests"
    candidates = sorted([*tests.glob("ops/test_*.py"), *tests.glob("paged/test_*.py")])
    memory, engine = tests / "ops/test_memory.py", tests / "engine/test_gpu_runner.py"
    both = [engine, tests / "engine/test_families.py", memory]
    both += [file for file in candidates if "target" in file.read_text()]
    kernels = [tests / f"triton_kernels/test_{name}.py" for name in ("tree_attention", "layer", "decoding")]
    packed = [tests / "models/test_packed_logprobs.py", tests / "triton_kernels/test_launchers.py"]
    triton = [*kernels, *both, *packed]
    split = [(file, PARTS.get(file.stem, 1)) for file in sorted(triton, key=lambda x: x.stem not in PARTS)]
    return [
        *(Tests(file, "triton", f"{part}/{parts}") for file, parts in split for part in range(parts)),
        *(Tests(file, "cuda") for file in [*both, tests / "cuda_host/test_kernel_paths.py"]),
        *(Tests(file, "default") for file in (engine, memory, tests / "ops/test_torch_library.py")),
        *(Tests(tests / "models/test_families.py", "default", f"{part}/3") for part in range(3)),
    ]


def conformance(workspace: Workspace, deadline: float) -> Report:
    sample = [Tests(ROOT / "tests/paged/test_append_kv.py", backend, "0/4") for backend in BACKENDS]
    chosen = sample if workspace.dry else suite()
    jobs = [_job(workspace, tests) for tests in chosen]
    run(workspace, jobs, deadline, workspace.workers)
    return _summary(workspace, chosen, jobs)


def sanitizer(workspace: Workspace, deadline: float) -> Report:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = os.pathsep.join([f"{home}/bin", *os.get_exec_path()])
    program = shutil.which("compute-sanitizer", path=folders)
    if not (program or workspace.dry):
        return {"status": "absent", "reason": "compute-sanitizer is neither in CUDA_HOME/bin nor on PATH"}

    every_kernel, paths = ROOT / "tests/ops/test_self_check.py", ROOT / "tests/cuda_host/test_kernel_paths.py"
    plan = [(tool, Tests(every_kernel, backend)) for tool in CLEAN for backend in BACKENDS]
    plan += [("memcheck", Tests(paths, "cuda", f"{part}/4")) for part in range(4)]
    if workspace.dry:
        plan = [("memcheck", Tests(every_kernel, "triton", "0/27"))]
    jobs = [_job(workspace, tests, tool) for tool, tests in plan]
    for job, (tool, _) in zip(jobs, plan, strict=True):
        # In torch's pool of memory, an access past the end of one tensor lands in another.
        job.environment = {**job.environment, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        if program and not workspace.dry:
            job.command = [program, "--tool", tool, "--report-api-errors", "no", *job.command]
    run(workspace, jobs, deadline, workspace.workers)

    if any("Device not supported" in job.output for job in jobs):
        return {"status": "absent", "reason": "compute-sanitizer does not support this device or its sandbox"}
    for job, (tool, _) in zip(jobs, plan, strict=True):
        if job.status == "passed" and CLEAN[tool] not in job.output and not workspace.dry:
            job.status = "failed"
    report = _summary(workspace, [tests for _, tests in plan], jobs)
    if workspace.dry and report["status"] == "passed":
        report |= {"status": "skipped", "reason": "a dry run has the tests, but not compute-sanitizer"}
    return report


def _job(workspace: Workspace, tests: Tests, label: str = "tests") -> Job:
    name = "-".join([label, tests.backend, tests.file.stem, tests.part.partition("/")[0]])
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pgpu_plugin", "-pno:cacheprovider"]
    environment = {
        "FASTRL_OUTCOMES": str(workspace.logs / f"{name}.jsonl"),
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return Job(name, [*pytest, f"--backend={tests.backend}", f"--part={tests.part}", tests.file], environment)


def _summary(workspace: Workspace, chosen: Sequence[Tests], jobs: Sequence[Job]) -> Report:
    counts = {tests.backend: Counter[str]() for tests in chosen}
    skips, failures = Counter[str](), {}
    for tests, job in zip(chosen, jobs, strict=True):
        path = Path(job.environment["FASTRL_OUTCOMES"])
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        for test, last in {line["test"]: line for line in map(json.loads, lines)}.items():
            counts[tests.backend][last["outcome"]] += 1
            if last["outcome"] == "skipped":
                skips[last["reason"]] += 1
            elif last["outcome"] == "failed":
                failures[test] = last["reason"]
        if job.exit_code == NO_TESTS and lines:  # the whole file was skipped, and is counted so
            job.status = "passed"

    statuses = [job.status for job in jobs] + ["failed"] * len(failures)
    report: Report = {"status": worst(statuses), "counts": counts, "skips": skips, "failures": failures}
    idle = [name for name in counts if not counts[name]["passed"] and not (workspace.dry and name == "cuda")]
    if idle and report["status"] == "passed":
        report |= {"status": "failed", "reason": f"no test passed for {' or '.join(idle)}"}
    return report | {"jobs": {job.name: job.report() for job in jobs if job.status != "passed"}}
