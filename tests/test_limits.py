import os
import resource
import subprocess
import sys

import pytest
import tiny
import torch

from fastrl import Engine, Learner, limits

MIB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a host of 64 GiB and 64 cores, with these lines in /proc and these files under its mounts."""
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 16 * MIB, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)

    def make(memberships, mounts, files):
        mountinfo = [f"9 1 0:3 {root} {tmp_path}/{at} rw shared:4 - {kind}" for root, at, kind in mounts]
        files = {
            "proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemAvailable:   {40 * MIB} kB",
            "proc/self/cgroup": "\n".join(memberships),
            "proc/self/mountinfo": "\n".join(mountinfo),
        } | files
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return limits.total_memory() / MIB, limits.available_memory() / MIB, limits.cpu_count()

    return make


def test_without_limits_the_host_counts(machine):
    files = {"cg/a/memory.max": "max", "cg/a/memory.current": MIB, "cg/a/cpu.max": "max 100000"}
    assert machine(["0::/a"], [("/", "cg", "cgroup2 cgroup2 rw")], files) == (64 * 1024, 40 * 1024, 64)


def test_version_2_takes_the_tightest_of_the_groups_above_and_counts_file_cache_as_free(machine):
    files = {
        "c g/job/memory.max": 1000 * MIB,
        "c g/job/memory.current": 900 * MIB,
        "c g/job/memory.stat": f"anon {700 * MIB}\nactive_file {50 * MIB}\ninactive_file {150 * MIB}",
        "c g/job/cpu.max": "250000 100000",
        "c g/job/step:1/memory.max": "max",
        "c g/job/step:1/memory.high": 800 * MIB,
        "c g/job/step:1/memory.current": 100 * MIB,
        "c g/job/step:1/cpu.max": "400000 100000",
        "c g/other/memory.max": MIB,
    }
    assert machine(["0::/job/step:1"], [("/", r"c\040g", "cgroup2 cgroup2 rw")], files) == (800, 300, 2)


def test_version_1_in_a_container_that_sees_only_its_own_group(machine):
    mounts = [
        ("/docker/1f", "memory", "cgroup cgroup rw,memory"),
        ("/docker/1f", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]
    stat = {"inactive_file": 1, "total_inactive_file": 24, "hierarchical_memory_limit": 512}
    files = {
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.usage_in_bytes": 124 * MIB,
        "memory/memory.stat": "\n".join(f"{name} {size * MIB}" for name, size in stat.items()),
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    memberships = ["4:memory:/docker/1f", "2:cpu,cpuacct:/docker/1f", "0::/"]
    assert machine(memberships, mounts, files) == (512, 412, 1)
    assert machine(memberships, mounts, files | {"cpu/cpu.cfs_quota_us": -1})[2] == 64


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_under_an_rlimit_what_is_available_can_be_allocated_and_no_more(kind):
    source = f"""
import mmap, os, resource, sys
from fastrl import limits
resource.setrlimit(resource.{kind}, (1 << 29, 1 << 29))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert (limits.total_memory(), limits.cpu_count()) == (1 << 29, 1) and "torch" not in sys.modules
mmap.mmap(-1, limits.available_memory() - (4 << 20), mmap.MAP_PRIVATE).close()
print("fits", flush=True)
mmap.mmap(-1, limits.available_memory() + (4 << 20), mmap.MAP_PRIVATE)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "fits\n", done.stderr
    assert "Cannot allocate memory" in done.stderr


@pytest.mark.parametrize(
    ("make", "variable", "expected"), [(Engine, "", 2), (Learner, "", 2), (Engine, "3", 3)]
)
def test_threads_follow_the_quota_unless_the_user_sets_them(
    machine, monkeypatch, request, make, variable, expected
):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    machine(["0::/"], [("/", "cg", "cgroup2 cgroup2 rw")], {"cg/cpu.max": "250000 100000"})
    limits.follow_quota.cache_clear()
    for threads in expected, 3:  # the second time, the count is the user's
        torch.set_num_threads(3)
        make(tiny.model())
        assert torch.get_num_threads() == threads
