"""A model's Python code, run in a process of its own inside bubblewrap."""

import contextlib
import math
import os
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from fastrl.envs.tools.tool import Tool, ToolError, tool

DISK_BYTES = 64 * 2**20
_CHILD = Path(__file__).with_name("python_child.py")
_EXECUTABLE = os.path.realpath(sys.executable)
_PACKAGES = site.getsitepackages()
_ENVIRONMENT = {"LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
# Calls take turns, so that one's time limit does not depend on how many others there are.
_cores = threading.Semaphore(
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)


class Python:
    """The tool `python(code)`. Each call starts afresh, and has `timeout` seconds.

    With `isolated=False` the code can reach your network and your files.
    """

    def __init__(
        self, *, timeout: float = 5.0, memory_mb: int = 1024, max_output: int = 65536, isolated: bool = True
    ) -> None:
        if not (0 < timeout < math.inf and memory_mb > 0 and max_output > 0):
            raise ValueError("Python: timeout, memory_mb and max_output must be positive and finite")
        self._timeout, self._memory_mb, self._max_output = timeout, memory_mb, max_output
        self._sandbox = _probed_sandbox() if isolated else []
        self._tool = tool(self._run, name="python", timeout=math.inf)

    def episode(self) -> contextlib.AbstractContextManager[list[Tool]]:
        return contextlib.nullcontext([self._tool])

    def _run(self, code: str) -> str:
        """Run Python code and return what it prints. Nothing is kept between calls."""
        limits = [math.ceil(self._timeout) + 1, self._memory_mb * 2**20, DISK_BYTES]
        python = [_EXECUTABLE, "-SPBu", str(_CHILD), *map(str, limits), *_PACKAGES]
        with (
            _cores,
            tempfile.TemporaryFile() as source,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ):
            source.write(code.encode(errors="replace"))
            source.seek(0)
            with subprocess.Popen(
                [*self._sandbox, *python],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_ENVIRONMENT,
                start_new_session=True,
            ) as process:
                try:
                    output, fault = self._watch(process)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        text = output[: self._max_output].decode(errors="replace").rstrip()
        if fault:
            raise ToolError(f"{fault}\n{text}".rstrip())
        if process.returncode:  # the end holds the exception, and must survive a cut
            raise ToolError(f"the code exited with status {process.returncode}\n{text[-1000:]}".rstrip())
        return text or "(no output)"

    def _watch(self, process: subprocess.Popen[bytes]) -> tuple[bytes, str | None]:
        """The output, and the limit that was passed, if one was."""
        assert process.stdout
        deadline = time.monotonic() + self._timeout
        output = b""
        poll = select.poll()  # select() cannot take the high descriptors of a busy trainer
        poll.register(process.stdout, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0 and poll.poll(left * 1000):
            if not (chunk := os.read(process.stdout.fileno(), 65536)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
                    return output, None
            output += chunk
            if len(output) > self._max_output:
                return output, f"stopped after printing more than {self._max_output} bytes"
        return output, f"timed out after {self._timeout:g} s"


def _probed_sandbox() -> list[str]:
    """The start of a command that has been seen to run Python in isolation."""
    reason = "bubblewrap (bwrap) is not installed"
    if bwrap := shutil.which("bwrap"):
        # Before version 0.7, a tmpfs has no size limit; then there is nowhere to write.
        for scratch in (["--size", str(DISK_BYTES), "--tmpfs", "/tmp"], ["--dir", "/tmp"]):
            sandbox = _sandbox(bwrap, scratch)
            probe = subprocess.run(
                [*sandbox, _EXECUTABLE, "-Sc", "import ctypes"], capture_output=True, env=_ENVIRONMENT
            )
            if probe.returncode == 0:
                return sandbox
            reason = f"bubblewrap does not work here: {probe.stderr.decode(errors='replace').strip()[-300:]}"
    raise ValueError(
        f"the python tool cannot be isolated: {reason}. To let a model's code reach your network and your "
        "files, use Python(isolated=False) or --tools python:unisolated"
    )


def _sandbox(bwrap: str, scratch: list[str]) -> list[str]:
    # Libraries only: people keep their projects in /usr/src, and beside a virtual environment's folders.
    libraries = [
        f"{root}/{lib}" for root in ("", "/usr", "/usr/local", sys.base_prefix) for lib in ("lib", "lib64")
    ]
    system = ["/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo"]
    visible = dict.fromkeys([*libraries, *system, *_PACKAGES, _EXECUTABLE, str(_CHILD)])
    return [
        *(bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", *scratch, "--dev", "/dev"),
        *(part for path in visible for part in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
    ]
