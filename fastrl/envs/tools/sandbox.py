"""Python inside bubblewrap: no network, and of the machine's files only the libraries."""

import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

DISK_BYTES = 64 * 2**20
CHILD = str(Path(__file__).with_name("python_child.py"))
EXECUTABLE = os.path.realpath(sys.executable)
PACKAGES = site.getsitepackages()
ENVIRONMENT = {"LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class NoSandbox(Exception):
    """This machine cannot isolate a process; the message says why."""


def probed_sandbox(also_visible: Iterable[str] = ()) -> list[str]:
    """The start of a command that has been seen to run Python in isolation."""
    reason = "bubblewrap (bwrap) is not installed"
    if bwrap := shutil.which("bwrap"):
        # Before version 0.7, a tmpfs has no size limit; then there is nowhere to write.
        for scratch in (["--size", str(DISK_BYTES), "--tmpfs", "/tmp"], ["--dir", "/tmp"]):
            sandbox = _sandbox(bwrap, scratch, also_visible)
            probe = subprocess.run(
                [*sandbox, EXECUTABLE, "-Sc", "import ctypes"], capture_output=True, env=ENVIRONMENT
            )
            if probe.returncode == 0:
                return sandbox
            reason = f"bubblewrap does not work here: {probe.stderr.decode(errors='replace').strip()[-300:]}"
    raise NoSandbox(reason)


def _sandbox(bwrap: str, scratch: list[str], also_visible: Iterable[str]) -> list[str]:
    # Libraries only: people keep their projects in /usr/src, and beside a virtual environment's folders.
    libraries = [
        f"{root}/{lib}" for root in ("", "/usr", "/usr/local", sys.base_prefix) for lib in ("lib", "lib64")
    ]
    system = ["/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo"]
    visible = dict.fromkeys([*libraries, *system, *PACKAGES, EXECUTABLE, CHILD, *also_visible])
    return [
        *(bwrap, "--unshare-all", "--cap-drop", "ALL", *scratch, "--dev", "/dev"),
        *(part for path in visible for part in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
    ]
