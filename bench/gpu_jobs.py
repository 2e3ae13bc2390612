"""Runs commands side by side, and ends those that pass a deadline."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Report = dict[str, Any]


@dataclass(frozen=True)
class Workspace:
    site: Path  # the packages under test, and the working directory of every command
    logs: Path
    environment: Mapping[str, str]
    workers: int
    dry: bool


@dataclass
class Job:
    name: str
    command: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)
    status: str = "timeout"  # also that of a job whose turn never came
    exit_code: int | None = None
    output: str = ""

    def report(self) -> Report:
        tail = {} if self.status == "passed" else {"output": self.output[-3000:]}
        return {"status": self.status, "exit_code": self.exit_code, **tail}


def run(workspace: Workspace, jobs: Sequence[Job], deadline: float, workers: int = 1) -> None:
    """Fills in each job's outcome. `deadline` is on the clock of time.monotonic."""
    waiting, running = list(jobs), list[tuple[Job, subprocess.Popen[bytes]]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                running.append((waiting[0], _start(workspace, waiting.pop(0))))
            time.sleep(0.05)
            for job, process in [pair for pair in running if pair[1].poll() is not None]:
                running.remove((job, process))
                job.exit_code = process.returncode
                job.status = "failed" if process.returncode else "passed"
                _end(workspace, job, process)
    finally:
        for job, process in running:
            _end(workspace, job, process)


def worst(statuses: Sequence[str]) -> str:
    return next((status for status in ("failed", "timeout") if status in statuses), "passed")


def _start(workspace: Workspace, job: Job) -> subprocess.Popen[bytes]:
    with open(workspace.logs / f"{job.name}.log", "wb") as log:
        return subprocess.Popen(
            job.command,
            cwd=workspace.site,
            env={**workspace.environment, **job.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _end(workspace: Workspace, job: Job, process: subprocess.Popen[bytes]) -> None:
    """Kills the job's whole workspace: compilers and benchmark workers have process groups of their own."""
    for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == process.pid:
                os.kill(pid, signal.SIGKILL)
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver may never end
        process.wait(1)
    job.output = (workspace.logs / f"{job.name}.log").read_text(errors="replace")
