"""fastrl doctor"""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

import fastrl
from fastrl.ops import backends
from fastrl.ops.self_check import PROBLEMS

GPU_OPS = ("append_kv", "paged_attention", *backends.TRITON_OPS[1:])  # a CPU does without them


def run(args: list[str]) -> int:
    purpose = "Show which kernels run here and why, and check each against the reference."
    argparse.ArgumentParser("fastrl doctor", description=purpose).parse_args(args)
    print(f"fastrl {fastrl.__version__} in {Path(fastrl.__file__).parent}")
    print(
        f"Python {platform.python_version()}, "
        + ", ".join(map(_version, ("torch", "transformers", "triton")))
    )
    faults = [*_cpu(), *_gpu()]
    print(
        "\n"
        + (
            "\n".join(f"fault: {fault}" for fault in faults)
            or "Every kernel that runs here agrees with the reference."
        )
    )
    return 1 if faults else 0


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _cpu() -> Iterator[str]:
    """Prints a report, and yields the faults."""
    capabilities = torch.cpu.get_capabilities()
    print(f"\nCPU: {capabilities.get('cpu_name') or platform.machine()}")
    if reason := backends.obstacle("cpu", "cpu"):
        yield reason
        return
    cpu = backends.kernels("cpu")
    threads = cpu.threads() if cpu.native.threaded else "1 (built without OpenMP)"
    vnni = cpu.active.name == "avx512" and capabilities.get("avx512_vnni")
    print(f"  in use: {cpu.active.name}; threads: {threads}; int8 by VNNI: {'yes' if vnni else 'no'}")
    print(f"  bfloat16 products: {cpu.active.bfloat16_instructions() or 'widened to float32'}")
    for level in cpu.instruction_sets():
        with cpu.using(level):
            yield from _check(level, "cpu", [op for op in PROBLEMS if op not in GPU_OPS], torch.device("cpu"))


def _gpu() -> Iterator[str]:
    if not torch.cuda.is_available():
        why = "torch finds no device" if torch.version.cuda else "this torch is built for CPUs"
        print(f"\nGPU: none ({why})")
        return
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"\nGPU: {torch.cuda.get_device_name(device)}")
    for name in ("cuda", "triton"):
        if reason := backends.obstacle(name, "cuda"):
            print(f"  {name}: cannot run: {reason}")
        else:
            yield from _check(
                name, name, [op for op in PROBLEMS if name in backends.candidates(op, "cuda")], device
            )
    with warnings.catch_warnings(action="ignore"):
        for op in PROBLEMS:
            print(f"  {op} runs on: {backends.choose(op, None, torch.empty(0, device=device))}")


def _check(label: str, backend: str, ops: list[str], device: torch.device) -> list[str]:
    faults = [
        f"{op} on {label} in {dtype}: {fault}"
        for op in ops
        for dtype in (torch.float32, torch.bfloat16)
        if (fault := backends.self_check(op, backend, device, dtype))
    ]
    print(f"  {label}: {len(faults)} checks failed" if faults else f"  {label}: {len(ops)} ops pass")
    return faults
