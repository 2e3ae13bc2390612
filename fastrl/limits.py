"""The memory and the cores that this process may use, which in a container are not the host's."""

import functools
import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc")


def total_memory() -> int:
    """The most bytes that this process may hold. Unlike `available_memory`, it is the same on every run."""
    return min(limit for limit, _ in _memory_bounds())


def available_memory() -> int:
    """The bytes that this process may still allocate, counting the file cache that would make way."""
    return max(0, min(limit - used for limit, used in _memory_bounds()))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, in Python or in torch, on any device."""
    from torch import OutOfMemoryError

    on_a_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_a_cpu or isinstance(error, OutOfMemoryError | MemoryError)


def cpu_count() -> int:
    """How many threads can be busy at once without being throttled; at least one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


@functools.cache
def follow_quota() -> None:
    """Lowers torch's threads, and so the kernels', to the CPU quota, which torch does not read.

    It does so once, and not if the environment sets the count.
    """
    import torch

    is_set = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_set and (quota := min(_quotas(), default=0)) and quota < torch.get_num_threads():
        torch.set_num_threads(quota)


def _quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) (\d+)", _read(group / "cpu.max") or version_1):
            # Rounded down: the kernels' threads meet at barriers, so one that is throttled stalls them all.
            yield max(1, int(quota[1]) // int(quota[2]))


def _memory_bounds() -> Iterator[tuple[int, int]]:
    """Each limit on this process, with how much of it is taken."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield physical, physical - _sizes(PROC / "meminfo").get("MemAvailable", physical)

    status = _sizes(PROC / "self/status")
    for kind, counter in [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]:
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield soft, status.get(counter, 0)

    for group in _cgroups("memory"):
        stat = _sizes(group / "memory.stat")
        limits = [_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        # In version 1 this also tells of the groups above the one that a container sees.
        inherited = stat.get("hierarchical_memory_limit", math.inf)
        limit = min([inherited, *(int(text) for text in limits if text.isdigit())])
        if limit < math.inf:
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            cache = sum(
                stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file")
            )
            yield int(limit), max(0, used - cache)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them, whose limits hold too."""
    memberships = [line.split(":", 2) for line in _read(PROC / "self/cgroup").splitlines()]
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$", _read(PROC / "self/mountinfo"), re.M
    )
    for _, controllers, path in memberships:
        for root, mount, kind, options in mounts:
            in_version_1 = controller in controllers.split(",") and controller in options.split(",")
            if in_version_1 if kind == "cgroup" else not controllers:
                # A container's mount shows only the subtree at `root`. Such a path has its spaces in octal.
                root, mount = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), p) for p in (root, mount))
                own = PurePosixPath(path)
                below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount, part) for part in (below, *below.parents))


def _sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines such as "VmSize: 12 kB" and "active_file 4096"."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", _read(path), re.M)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:  # not Linux, or not this version of control groups
        return ""
