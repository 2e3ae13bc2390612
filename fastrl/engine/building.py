"""Chooses how a model is run."""

import copy
import warnings

import torch

from fastrl.engine.cpu_runner import CpuRunner
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.native_core import NativeCore
from fastrl.engine.transformers_core import TransformersCore
from fastrl.models.architecture import Architecture, why_not_native
from fastrl.models.loading import Model

Core = NativeCore | TransformersCore
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


def resolve_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        fast_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if fast_bfloat16 else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}; not {name!r}")
    return DTYPES[name]


def build_core(
    model: Model, dtype: torch.dtype, device: torch.device, max_batch: int, cache_bytes: int | None
) -> Core:
    reason = why_not_native(model)
    if device.type not in ("cpu", "cuda"):
        reason = f"there are no native kernels for device {device.type}"
    if dtype == torch.int8 and (reason or device.type != "cpu"):
        raise ValueError(
            f"dtype int8 needs the native engine on a CPU, but {reason or f'the device is {device}'}"
        )
    if reason:
        warnings.warn(
            f"fastrl: using the slower transformers fallback: {reason}", RuntimeWarning, stacklevel=3
        )
        own = copy.deepcopy(model).to(device).requires_grad_(False).eval()
        for parameter in own.parameters():  # not the buffers: RoPE's frequencies need their precision
            parameter.data = parameter.data.to(dtype)
        return TransformersCore(own, max_batch)

    tensors = dict(model.named_parameters())
    inputs = (Architecture.of(model), {name: tensor.shape for name, tensor in tensors.items()}, dtype)
    runner = CpuRunner(*inputs) if device.type == "cpu" else GpuRunner(*inputs, device)
    runner.weights.load(tensors)
    return NativeCore(runner, max_batch, cache_bytes)
