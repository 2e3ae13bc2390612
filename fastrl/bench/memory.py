"""Resident memory, from Linux's /proc. Elsewhere it is unknown."""

import contextlib
from pathlib import Path

from fastrl.learner.malloc import return_freed_memory
from fastrl.ops import buffers


def return_freed() -> None:
    """Hands the allocator's spare pages back, so that reusing them counts as growth."""
    buffers.drop_spare()
    return_freed_memory()


def reset_peak(pid: int) -> bool:
    try:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")), 0)


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread has ended
            children += listing.read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]
