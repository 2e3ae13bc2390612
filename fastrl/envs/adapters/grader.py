"""Runs another library's grader, which evaluates the model's text, in the Python tool's sandbox."""

import atexit
import contextlib
import functools
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

MEMORY_BYTES = 4 * 2**30  # of address space, of which the libraries reserve much
PATIENCE_SECONDS = 300.0  # by the clock, for an import or for an answer that sleeps
_CHILD = str(Path(__file__).with_name("grader_child.py"))
_MAKING = threading.Lock()


class GraderError(RuntimeError):
    """The grader raised an exception."""


class Grader:
    """A process that has imported `module` and run `warm_up`. Threads take turns at it."""

    def __init__(self, module: str, warm_up: str) -> None:
        from fastrl.envs.tools import sandbox

        self._module, self._lock = module, threading.Lock()
        self._process: Any = None
        library = Path(str(sys.modules[module.partition(".")[0]].__file__)).parent
        installed = [
            folder for folder in sys.path if str(folder).endswith(("site-packages", "dist-packages"))
        ]
        limits = [MEMORY_BYTES, sandbox.DISK_BYTES]
        settings = json.dumps([module, warm_up, sandbox.CHILD, limits, [*installed, str(library.parent)]])
        self._python, self._environment = [sandbox.EXECUTABLE, "-SPB", _CHILD, settings], sandbox.ENVIRONMENT
        try:
            self._sandbox = sandbox.probed_sandbox([_CHILD, str(library), *installed])
        except sandbox.NoSandbox as reason:
            self._sandbox = []
            warnings.warn(
                f"fastrl: {library.name} evaluates the model's answers, and your files and network are in "
                f"their reach: {reason}",
                RuntimeWarning,
                stacklevel=2,
            )
        atexit.register(self.close)
        self._start()

    def score(self, function: Callable[..., Any], *args: Any, seconds: float) -> float | None:
        """`function(*args)`, or None if it computes for more than `seconds` or ends its process."""
        request = pickle.dumps((function, args, seconds))
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                self._process.stdin.write(request)
                self._process.stdin.flush()
                reply = self._reply()
            except BaseException:  # the late reply would be taken for the next one
                self.close()
                raise
        if isinstance(reply, str):
            raise GraderError(reply)
        return None if reply is None else float(reply)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)

    def _start(self) -> None:
        self.close()
        self._process = subprocess.Popen(
            [*self._sandbox, *self._python],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=tempfile.gettempdir(),
            env=self._environment,
            start_new_session=True,
        )
        if (reply := self._reply()) is not True:
            self.close()
            raise ImportError(f"{self._module} cannot be imported in the graders' process: {reply}")

    def _reply(self) -> Any:
        """JSON, never a pickle: it comes from where the model's text has run."""
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        for _ in range(int(PATIENCE_SECONDS * 4)):  # an episode can be abandoned only between waits
            if poll.poll(250):
                if line := self._process.stdout.readline(4096):
                    return json.loads(line)
                break
        raise OSError(f"the process that runs {self._module} has stopped answering")


def grader_for(module: str, warm_up: str = "") -> Grader:
    """One for all episodes."""
    with _MAKING:
        return _made(module, warm_up)


_made = functools.cache(Grader)
