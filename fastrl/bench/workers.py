"""A contender in a process of its own, so that its peak memory is its own."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastrl.bench import memory
from fastrl.bench.case import Absent, Outputs
from fastrl.bench.workload import Workload

LONGEST_WAIT = 3600  # seconds
# The package goes last on the path, so that a peer's interpreter keeps its own libraries.
_LAUNCH = "import sys; sys.path.append(sys.argv[1]); from fastrl.bench.serving import main; main()"


class Worker:
    """Runs `player`, a "module:function". Between turns it is suspended, so none of its threads can spin."""

    def __init__(
        self,
        player: str,
        workload: Workload,
        python: str = sys.executable,
        tree: Path | None = None,
        **options: Any,
    ) -> None:
        """The player is that of the built checkout `tree`, if one is given."""
        self._on_cpu = workload.device == "cpu"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._peak: int | None = None
        self._request = json.dumps([player, asdict(workload), options])
        self._process: Any = subprocess.Popen(
            [python, "-c", _LAUNCH, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": str(workload.threads), "HF_HUB_OFFLINE": "1"},
            cwd=tree,  # `-c` puts it first on the path
            process_group=0,
        )

    def warm_up(self) -> Outputs:
        outputs: Outputs = self._ask(self._request)["outputs"]
        for pid in memory.family(self._process.pid):
            memory.reset_peak(pid)  # loading is no part of the work
        return outputs

    def turn(self) -> float:
        reply = self._ask("turn")
        if not self._on_cpu:
            self._peak = reply["device_bytes"]
        else:
            with contextlib.suppress(OSError):
                self._peak = sum(map(memory.peak, memory.family(self._process.pid)))
        return float(reply["seconds"])

    def finish(self) -> int | None:
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._signal(signal.SIGKILL)  # also any server that it started
        self._process.wait()
        self._process.stdout.close()
        self._log.close()
        return self._peak

    def _ask(self, request: str) -> dict[str, Any]:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], LONGEST_WAIT)[0]:
            raise TimeoutError(f"no answer in {LONGEST_WAIT} s")
        line = self._process.stdout.readline()
        reply: dict[str, Any] = json.loads(line) if line else {"error": self._obituary()}
        if "absent" in reply:
            raise Absent(reply["absent"])
        if "error" in reply:
            self._log.seek(0)
            raise ChildProcessError(f"{reply['error']}\n{self._log.read().decode(errors='replace')}")
        self._signal(signal.SIGSTOP)
        return reply

    def _obituary(self) -> str:
        status = self._process.wait()
        return f"its process ended with status {status}" + (", perhaps out of memory" if status == -9 else "")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
