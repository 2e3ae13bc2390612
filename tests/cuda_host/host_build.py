"""Builds csrc/cuda for the host under the sanitizers, and runs the conformance suite on the result."""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
KERNELS = sorted(CSRC.glob("cuda/*.cu"))
WORKERS = min(os.cpu_count() or 1, 8)

CXX = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-mf16c"]
# A GPU faults on a misaligned vector; x86 mostly does not.
SANITIZE = ["-fsanitize=address,alignment,bounds,shift", "-fno-sanitize-recover=all"]


def in_parallel(function, items):
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(function, items))


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def library(name):
    return run("g++", f"-print-file-name={name}").strip()


def obstacle():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the shim's fibres are written for Linux on x86-64"
    probe = [*CXX, *SANITIZE, "-x", "c++", "-", "-o", os.devnull]
    try:
        subprocess.run(probe, input=b"_Float16 x; int main() {}", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "the shim needs g++ 12 or newer, with its sanitizer libraries"
    return None


def compile_kernel(source, folder):
    # The shim comes first, so that its cuda/instructions.cuh is the one found.
    flags = [*SANITIZE, "-O1", "-g1", f"-I{HERE / 'shim'}", f"-I{source.parents[1]}", "-x", "c++"]
    run(*CXX, *flags, "-c", source, "-o", folder / f"{source.stem}.o")


def build(folder):
    """Compiles everything into `folder`, and returns the module."""
    import pybind11

    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", f"-I{CSRC}"]
    jobs = [
        lambda: run(*CXX, *python, "-c", CSRC / "bindings/cuda.cpp", "-o", folder / "bindings.o"),
        lambda: run(*CXX, "-O2", "-c", HERE / "shim/threads.cpp", "-o", folder / "threads.o"),
        *(lambda source=source: compile_kernel(source, folder) for source in KERNELS),
    ]
    in_parallel(lambda job: job(), jobs)
    return link(folder)


def link(folder):
    run(*CXX, *SANITIZE, "-shared", *folder.glob("*.o"), "-o", folder / "module.so")
    return folder / "module.so"


class Outcome(NamedTuple):
    status: int
    output: str
    passed: list
    skipped: list


def run_suite(module, order, *arguments):
    """Runs the `cuda` cases of the tests that `arguments` select, in a process of their own."""
    report = module.parent / f"{order}.xml"
    report.unlink(missing_ok=True)
    environment = {
        **os.environ,
        "CUDA_HOST_MODULE": str(module),
        "CUDA_HOST_ORDER": order,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(HERE),
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Fresh memory is filled with NaN, so that an output or scratch value that was never written shows.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:"
        "malloc_context_size=0:quarantine_size_mb=16:malloc_fill_byte=255:max_malloc_fill_size=16777216",
    }
    options = ["-q", "-p", "on_host", "-p", "no:cacheprovider", "--capture=sys", f"--junitxml={report}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    names = {case: f"{case.get('classname')}::{case.get('name')}" for case in cases}
    passed = [names[case] for case in cases if len(case) == 0]
    reasons = {names[case]: skip.get("message") for case in cases for skip in case.findall("skipped")}
    skipped = [
        name for name, reason in reasons.items() if "has no " not in reason
    ]  # some ops are Triton's alone
    return Outcome(done.returncode, done.stdout, passed, skipped)
