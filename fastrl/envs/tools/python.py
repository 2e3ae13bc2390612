"""A model's Python code, run in a process of its own inside bubblewrap."""

import contextlib
import math
import os
import select
import signal
import subprocess
import tempfile
import threading
import time

from fastrl.envs.tools import sandbox
from fastrl.envs.tools.tool import Tool, ToolError, tool
from fastrl.limits import cpu_count
from fastrl.user_code.outages import Outage

# Calls take turns, so that one's time limit does not depend on how many others there are.
_cores = threading.Semaphore(cpu_count())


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
        try:
            self._sandbox = [*sandbox.probed_sandbox(), "--die-with-parent"] if isolated else []
        except sandbox.NoSandbox as reason:
            raise ValueError(
                f"the python tool cannot be isolated: {reason}. To let a model's code reach your network and "
                "your files, use Python(isolated=False) or --tools python:unisolated"
            ) from None
        self._tool = tool(self._run, name="python", timeout=math.inf)

    def episode(self) -> contextlib.AbstractContextManager[list[Tool]]:
        return contextlib.nullcontext([self._tool])

    def _run(self, code: str) -> str:
        """Run Python code and return what it prints. Nothing is kept between calls."""
        try:
            return self._execute(code)
        except OSError as error:  # the machine is out of processes or disk, which is not the code's doing
            raise Outage(f"the code could not be started: {error}") from error

    def _execute(self, code: str) -> str:
        limits = [math.ceil(self._timeout) + 1, self._memory_mb * 2**20, sandbox.DISK_BYTES]
        python = [sandbox.EXECUTABLE, "-SPBu", sandbox.CHILD, *map(str, limits), *sandbox.PACKAGES]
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
                env=sandbox.ENVIRONMENT,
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
