"""Compiles csrc/cpu and driver.cpp in ways that the Python module is not."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
COMMON = ["-std=c++17", "-Wall", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", f"-I{CSRC}"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class Toolchain(NamedTuple):
    compiler: list[str]
    levels: dict[str, list[str]]
    scratch: Path
    launcher: list[str]


NEON = Toolchain(
    ["aarch64-linux-gnu-g++", "-O1", "-static"], {"baseline": []}, CSRC / "cpu/scratch.cpp", ["qemu-aarch64"]
)
SANITIZED = Toolchain(
    [
        "g++",
        "-Og",
        "-g1",
        "-fsanitize=address,undefined,float-cast-overflow",
        # AddressSanitizer stops at a bad pointer anyway, and these checks double the time to compile.
        "-fno-sanitize=null,object-size,pointer-overflow,vptr",
        "-fno-sanitize-recover=all",
        f"-I{HERE / 'modelled'}",
    ],
    {"baseline": [], "avx2": AVX2, "avx512": AVX512},
    HERE / "strict_scratch.cpp",
    [],
)


def obstacle(toolchain, folder):
    """Why this machine cannot build and run an empty program with the toolchain; None if it can."""
    program, flags = folder / "empty", [flag for level in toolchain.levels.values() for flag in level]
    (folder / "empty.cpp").write_text("#include <omp.h>\nint main() {}\n")
    try:
        run([*toolchain.compiler, *COMMON, *flags, folder / "empty.cpp", "-o", program])
        run([*toolchain.launcher, program])
    except (OSError, RuntimeError) as error:
        return f"{' with '.join([toolchain.compiler[0], *toolchain.launcher])} does not work here: {error}"
    return None


def build(toolchain, folder):
    """Gives the driver's path. The objects of each level lie beside it, in a folder of the level's name."""
    compiler = [*toolchain.compiler, *COMMON]
    hosts = [HERE / "driver.cpp", CSRC / "cpu/dispatch.cpp", toolchain.scratch]
    headers, objects = {}, {folder / f"{source.stem}.o": [*compiler, source] for source in hosts}
    for level, flags in toolchain.levels.items():
        (folder / level).mkdir()
        command = [*compiler, *flags, f"-DFASTRL_ISA={level}"]
        headers[folder / level / "prelude.h.gch"] = [*command, HERE / "prelude.h"]
        command += [f"-I{folder / level}", f"-I{HERE}", "-include", "prelude.h"]
        for source in sorted(CSRC.glob("cpu/kernels/*.cpp")):
            objects[folder / level / f"{source.stem}.o"] = [*command, source]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for jobs in (headers, objects):
            list(pool.map(run, ([*command, "-c", "-o", target] for target, command in jobs.items())))
    for header in headers:
        header.unlink()  # each is about 100 MB
    run([*compiler, *objects, "-o", folder / "driver"])
    return folder / "driver"


def run(command):
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}\n{done.stderr}")
    return done.stdout


def environment():
    # The leak check needs ptrace, which containers often forbid. Spinning threads would starve the others.
    return os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
