"""Builds the native module with ninja. It links neither libtorch nor anything else outside the compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).parent.resolve() / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
COMMON = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{CSRC}"]
PYTHON = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]

# Every kernel is compiled once for each of these. The baseline comes first, so that the linker prefers it.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = platform.machine().lower() in ("x86_64", "amd64")
INSTRUCTION_SETS = {"baseline": [], "avx2": AVX2, "avx512": AVX512} if X86 else {"baseline": []}

Job = tuple[Path, str, list[str]]  # source, variant, command


def openmp_flags() -> list[str]:
    probe = [*CXX, "-fopenmp", "-x", "c++", "-", "-o", os.devnull]
    found = (
        subprocess.run(probe, input=b"#include <omp.h>\nint main() {}", capture_output=True).returncode == 0
    )
    return ["-fopenmp"] if found else ["-Wno-unknown-pragmas"]


def cpu_module() -> tuple[list[Job], list[str]]:
    """The compile jobs and the link flags of fastrl._cpu."""
    openmp = openmp_flags()
    compiler = [*CXX, *COMMON, *openmp, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    jobs = [(CSRC / "bindings/cpu.cpp", "host", [*compiler, *PYTHON, "-O1"])]
    jobs += [(source, "host", compiler) for source in sorted(CSRC.glob("cpu/*.cpp"))]
    for name, flags in INSTRUCTION_SETS.items():
        command = [*compiler, *flags, "-ffp-contract=fast", "-fno-math-errno", f"-DFASTRL_ISA={name}"]
        jobs += [(source, name, command) for source in sorted(CSRC.glob("cpu/kernels/*.cpp"))]
    return jobs, openmp


MODULES = {"fastrl._cpu": cpu_module}


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if shutil.which(CXX[0]) is None:
            sys.exit(f"fastrl needs a C++17 compiler, and {CXX[0]!r} was not found: install g++, or set CXX")
        jobs, link_flags = MODULES[ext.name]()
        link_flags += shlex.split(os.environ.get("LDFLAGS", ""))
        if sys.platform == "darwin":
            link_flags += ["-undefined", "dynamic_lookup"]
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            plan = ninja_syntax.Writer(file)
            plan.rule("compile", "$run -MMD -MF $out.d -c $in -o $out", "$out", "$out.d", deps="gcc")
            plan.rule("link", "$run -shared $in -o $out $flags", "$out")
            objects = [f"{source.parent.name}.{source.stem}.{variant}.o" for source, variant, _ in jobs]
            for target, (source, _, command) in zip(objects, jobs, strict=True):
                plan.build(target, "compile", str(source), variables={"run": quote(command)})
            plan.build("module", "link", objects, variables={"run": quote(CXX), "flags": quote(link_flags)})
        subprocess.run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", folder], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module", target)


def quote(command: list[str]) -> str:
    return ninja_syntax.escape(shlex.join(command))


setup(
    packages=find_packages(include=["fastrl", "fastrl.*"]),
    package_data={"fastrl": ["py.typed"]},
    ext_modules=[Extension(name, sources=[]) for name in MODULES],
    cmdclass={"build_ext": NinjaBuild},
)
