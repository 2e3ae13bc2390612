"""Builds the native modules with ninja. They link neither libtorch nor anything else outside the compilers.

fastrl._cuda is built if nvcc is found. FASTRL_CUDA_ARCHS names its architectures ("90", "8.0;9.0"), and makes
a failure to build it an error; "none" leaves it out.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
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

CUDA_ARCHS = [80, 89, 90, 100]
OLDEST_NVCC = (11, 8)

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


class ToolkitError(Exception):
    """The CUDA toolkit is missing, or cannot build what was asked for."""


def requested_archs() -> list[int] | None:
    """FASTRL_CUDA_ARCHS as numbers such as 90; None if it is not set."""
    text = os.environ.get("FASTRL_CUDA_ARCHS", "").strip()
    if not text:
        return None
    if text.lower() == "none":
        return []
    words = [re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)(?:\+PTX)?", word) for word in re.split(r"[;,\s]+", text)]
    archs = [int(word[1] + word[2]) for word in words if word]
    if len(archs) < len(words) or min(archs) < CUDA_ARCHS[0]:
        sys.exit(
            f"FASTRL_CUDA_ARCHS is {text!r}; it must list compute capabilities of 8.0 or more, "
            "such as '90' or '8.0;9.0', or be 'none'"
        )
    return sorted(set(archs))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def output_of(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise ToolkitError(f"`{shlex.join(command)}` failed:\n{done.stdout}")
    return done.stdout


def code_flags(nvcc: str) -> list[str]:
    """Machine code for each architecture, and the last one's PTX for later GPUs."""
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if not release or (int(release[1]), int(release[2])) < OLDEST_NVCC:
        raise ToolkitError(f"{nvcc} is older than CUDA {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]}")
    known = output_of(nvcc, "--list-gpu-code").split()
    archs = requested_archs() or [arch for arch in CUDA_ARCHS if f"sm_{arch}" in known]
    if unknown := [arch for arch in archs if f"sm_{arch}" not in known]:
        raise ToolkitError(f"{nvcc} does not know sm_{unknown[0]}, only {', '.join(known)}")
    codes = [*((arch, "sm") for arch in archs), (archs[-1], "compute")]
    return [f"-gencode=arch=compute_{arch},code={kind}_{arch}" for arch, kind in codes]


def cuda_module() -> tuple[list[Job], list[str]]:
    """The compile jobs and the link flags of fastrl._cuda."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise ToolkitError("nvcc is neither in CUDA_HOME/bin nor on PATH")
    host = ["-ccbin", CXX[0]] if len(CXX) == 1 and "CXX" in os.environ else []
    compiler = [nvcc, *host, "-std=c++17", "-O3", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    compiler += code_flags(nvcc)
    bindings = [*CXX, *COMMON, *shlex.split(os.environ.get("CXXFLAGS", "")), *PYTHON, "-O1"]
    jobs = [(CSRC / "bindings/cuda.cpp", "host", bindings)]
    jobs += [(source, "device", compiler) for source in sorted(CSRC.glob("cuda/*.cu"))]

    # nvcc may be a wrapper or a link, so it is asked where its libraries are.
    settings = dict(re.findall(r"#\$ (\w+)=(.*)", output_of(nvcc, *host, "--dryrun", str(jobs[1][0]))))
    folders = [*shlex.split(settings.get("LIBRARIES", "")), f"-L{settings.get('TOP', '/usr')}/lib"]
    # Hidden, so that this copy of the runtime and torch's never answer for each other.
    return jobs, [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


MODULES = {"fastrl._cpu": cpu_module, "fastrl._cuda": cuda_module}


def extensions() -> list[Extension]:
    archs = requested_archs()
    with_cuda = find_nvcc() if archs is None else archs
    cuda = [Extension("fastrl._cuda", sources=[], optional=archs is None)] if with_cuda else []
    return [Extension("fastrl._cpu", sources=[]), *cuda]


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            self.build_with_ninja(ext)
        except (ToolkitError, OSError, subprocess.CalledProcessError) as error:
            if not ext.optional:
                sys.exit(f"{ext.name} could not be built: {error}")
            warnings.warn(f"going on without {ext.name}, which could not be built: {error}", stacklevel=1)

    def build_with_ninja(self, ext: Extension) -> None:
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
    packages=[
        *find_packages(include=["fastrl", "fastrl.*"]),
        *(f"fastrl_{name}" for name in find_packages("kernels", include=["triton", "triton.*"])),
    ],
    package_dir={"fastrl_triton": "kernels/triton"},
    package_data={"fastrl": ["py.typed", "**/*.toml", "**/*.html", "**/*.css", "**/*.js"]},
    ext_modules=extensions(),
    cmdclass={"build_ext": NinjaBuild},
)
