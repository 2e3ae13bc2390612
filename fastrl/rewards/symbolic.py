"""Ask math-verify, in a process of its own, whether two formulas are equal.

sympy can spend for ever inside one C call, which no signal or thread can interrupt; a process can be ended.
"""

import atexit
import contextlib
import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

TIMEOUT_SECONDS = 5.0
MAX_CHARACTERS = 1000


class Checker:
    """Starts its worker on first use and again after a timeout. Safe to call from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, gold: str, answer: str, timeout_seconds: float) -> bool:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                reply = self._ask(json.dumps([gold, answer, timeout_seconds]))
            except BaseException:  # after Ctrl-C, the late reply would be taken for the next one
                self.close()
                raise
            if not reply:  # the worker ended itself at the timeout
                self.close()
            return reply == b"1"

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.close()
        # Run by path, it imports neither fastrl nor the user's script. -P keeps its folder off sys.path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # A broken install must not pass for wrong answers. This also warms the parser up, off the clock.
        if self._ask(json.dumps([r"\frac{x}{2}", "0.5x", 120])) != b"1":
            raise RuntimeError("math-verify did not start; check it with: python -c 'import math_verify'")

    def _ask(self, request: str) -> bytes:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            return b""
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        return process.stdout.readline().strip()


_checker = Checker()
atexit.register(_checker.close)


def equivalent(gold: str, answer: str) -> bool:
    """Compare two LaTeX formulas. An answer that is too long or too slow to check is wrong."""
    return len(answer) <= MAX_CHARACTERS and _remembered(gold, answer)


@functools.lru_cache(maxsize=16384)  # samples repeat their answers, the slow ones too
def _remembered(gold: str, answer: str) -> bool:
    return _checker.check(gold, answer, TIMEOUT_SECONDS)
