"""The real build: setup.py drives nvcc, no kernel spills, and the module loads with or without a driver."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from cuda_host.host_build import KERNELS, ROOT

pytest.importorskip("ninja")
pytest.importorskip("pybind11")

TOOLKIT = os.environ.get("CUDA_HOME", os.devnull)
NVCC = shutil.which("nvcc", path=f"{TOOLKIT}/bin") or shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="nvcc is neither in CUDA_HOME/bin nor on PATH")
ARCHS = ["sm_80", "sm_89", "sm_90", "sm_100"] if os.getenv("FASTRL_WHOLE_GRIDS") else ["sm_90"]

# setup.py as it is, less the CPU module.
BUILD = """
import runpy, setuptools
setup = setuptools.setup
setuptools.setup = lambda ext_modules, **rest: setup(ext_modules=ext_modules[1:], **rest)
runpy.run_path("setup.py", run_name="__main__")
"""


def python(source, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "FASTRL_CUDA_ARCHS"}
    return subprocess.run(
        [sys.executable, "-c", source, *arguments],
        cwd=ROOT,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def build(folder, **variables):
    done = python(BUILD, "build_ext", "-t", folder / "temp", "-b", folder / "lib", **variables)
    return done, next(folder.glob("lib/fastrl/_cuda*"), None)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    known = subprocess.run([NVCC, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    archs = [arch for arch in ARCHS if arch in known]
    variables = {"NVCC_APPEND_FLAGS": "-Xptxas=-v", "FASTRL_CUDA_ARCHS": " ".join(archs)}
    done, module = build(tmp_path_factory.mktemp("nvcc"), **variables)
    assert module, done.stdout
    return done.stdout, module, archs


@needs_nvcc
def test_no_kernel_spills(built):
    reports = re.findall(r"entry function '(\w+)' for '(\w+)'\n.*\n\s*(.*)", built[0])
    kernels = [
        name for x in KERNELS for name in re.findall(r"__global__.*?(\w+_kernel)\(", x.read_text(), re.S)
    ]
    assert len(kernels) >= len(KERNELS)
    for arch in built[2]:
        for kernel in kernels:
            assert any(kernel in name and arch == where for name, where, _ in reports), (kernel, arch)
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert [report for report in reports if report[2] != clean] == []


@needs_nvcc
def test_the_gradient_of_logits_is_written_in_vector_stores(tmp_path):
    options = ["-std=c++17", "-O3", "-arch=sm_90", "--ptx", f"-I{ROOT / 'csrc'}", "-o", tmp_path / "out.ptx"]
    subprocess.run([NVCC, *options, ROOT / "csrc/cuda/logprobs.cu"], check=True)
    entries = [
        x for x in (tmp_path / "out.ptx").read_text().split(".entry ") if "backward" in x.split("(")[0]
    ]
    assert len(entries) == 5
    assert all(re.search(r"st\.global\S*\.v[24]\.", entry) for entry in entries)


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_module_loads_and_says_why_it_cannot_run(built):
    source = """
import sys, torch, fastrl
fastrl.__path__.insert(0, sys.argv[1])
from fastrl.ops import backends
from fastrl import _cuda
print(backends.obstacle("cuda", "cuda"), backends.obstacle("cuda", "cpu"), sep="\\n")
x = torch.zeros(1, 4)
_cuda.gae(0, x, x, None, None, None, x, x, 1.0, 1.0)
"""
    output = python(source, built[1].parent).stdout
    assert "there is no GPU with a driver for CUDA" in output
    assert "take CUDA tensors, not cpu ones" in output
    assert "RuntimeError: CUDA could not launch gae" in output


def test_a_missing_module_is_explained():
    source = """
import sys
sys.modules["fastrl._cuda"] = None
from fastrl.ops import backends
print(backends.obstacle("cuda", "cuda"))
"""
    assert "the CUDA kernels were not built" in python(source).stdout


def fake_toolkit(folder, release):
    """An nvcc that knows two architectures, and rejects the host compiler."""
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(
        f'#!/bin/sh\ncase "$*" in --version) echo "release {release}";; --list-gpu-code) echo sm_80 sm_90;;\n'
        '*--dryrun*) ;; *) echo "unsupported GNU version"; exit 1;; esac\n'
    )
    nvcc.chmod(0o755)
    return {"CUDA_HOME": str(folder), "CXX": "true"}


@pytest.mark.parametrize(("release", "why"), [("11.2", "older than CUDA 11.8"), ("12.4", "unsupported GNU")])
@pytest.mark.parametrize("asked", ["", "9.0"])
def test_an_unusable_nvcc_stops_only_a_build_that_asked_for_cuda(tmp_path, release, why, asked):
    done, module = build(tmp_path, FASTRL_CUDA_ARCHS=asked, **fake_toolkit(tmp_path, release))
    assert (module, done.returncode != 0, "going on without" in done.stdout) == (None, bool(asked), not asked)
    assert why in done.stdout


@pytest.mark.parametrize(
    ("asked", "codes"),
    [
        ("", {"sm_80", "sm_90", "compute_90"}),
        ("80", {"sm_80", "compute_80"}),
        ("9.0;8.0", {"sm_80", "sm_90", "compute_90"}),
        ("none", set()),
    ],
)
def test_the_variable_chooses_the_architectures(tmp_path, asked, codes):
    done, _ = build(tmp_path, FASTRL_CUDA_ARCHS=asked, **fake_toolkit(tmp_path, "12.4"))
    assert set(re.findall(r",code=(\w+)", done.stdout)) == codes


@pytest.mark.parametrize(
    ("asked", "why"), [("hopper", "must list"), ("7.5", "8.0 or more"), ("100", "does not know sm_100")]
)
def test_a_bad_architecture_is_explained(tmp_path, asked, why):
    done, _ = build(tmp_path, FASTRL_CUDA_ARCHS=asked, **fake_toolkit(tmp_path, "12.4"))
    assert done.returncode != 0
    assert why in done.stdout
