"""Starts kernels, and says how many programs a device wants."""

import functools
import warnings
from typing import Any

import torch
import triton
import triton.language as tl

# Triton's own library is compiled or interpreted according to the variable as it stood at import.
INTERPRETED = triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)


def _mend_interpreter() -> None:
    """Triton 3.6 takes int() of a one-element array for a loop's bounds, which numpy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs on the device of the first argument, on that device's current stream."""
    if 0 in grid:
        return
    if INTERPRETED:
        # numpy warns of every inf and NaN, even in lanes that are then discarded.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            kernel[grid](*args, **options)
        return
    with torch.cuda.device(args[0].get_device()):
        kernel[grid](*args, **options, enable_fp_fusion=True)  # not the default from Triton 3.10


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 4  # few enough for the interpreter, and enough that small tests reach the split paths


@functools.cache
def can_overlap(device: torch.device) -> bool:
    """Whether a kernel can start before the one ahead of it ends: CUDA's programmatic dependent launch."""
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().arch >= 90


def cdiv(size: int, block: int) -> int:
    """`triton.cdiv` without its call overhead, which is microseconds."""
    return -(-size // block)


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())
