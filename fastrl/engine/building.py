"""Chooses how a model is run."""

import copy
import warnings

import torch

from fastrl.engine.cpu_runner import CpuRunner
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.native_core import NativeCore
from fastrl.engine.transformers_core import TransformersCore
from fastrl.engine.weights import Weights
from fastrl.models.families import describe, why_not_native
from fastrl.models.kept import KeptActivations
from fastrl.models.loading import Model, narrow_parameters
from fastrl.models.working import WorkingWeights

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
    model: Model,
    dtype: torch.dtype,
    device: torch.device,
    max_batch: int,
    cache_bytes: int | None,
    working: WorkingWeights | None,
    consume: bool = False,
    kept: KeptActivations | None = None,
) -> Core:
    reason = why_not_native(model)
    if working is not None and not reason:
        if (working.dtype, working.embedding.device) != (dtype, device):
            raise ValueError(
                f"working weights are shared only with an engine of their own dtype and device; "
                f"these are {working.dtype} on {working.embedding.device}, and the engine {dtype} on {device}"
            )
        if device.type == "cpu":
            return NativeCore(CpuRunner(working.spec, working, dtype, kept), max_batch, cache_bytes)
        return NativeCore(GpuRunner(describe(model), working, max_batch), max_batch, cache_bytes)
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
        return TransformersCore(_narrow_copy(model, dtype, device, consume), max_batch)

    tensors, spec = dict(model.named_parameters()), describe(model)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    runner: CpuRunner | GpuRunner
    if device.type == "cpu":
        runner = CpuRunner(spec, shapes, dtype)
    else:
        runner = GpuRunner(spec, Weights.dense(spec, shapes, dtype, device), max_batch)
    assert isinstance(runner.weights, Weights)
    runner.weights.load(tensors, consume)
    return NativeCore(runner, max_batch, cache_bytes)


def _narrow_copy(model: Model, dtype: torch.dtype, device: torch.device, consume: bool) -> Model:
    """Its parameters begin as views of the model's, so that there is never a second copy in float32."""
    # Unlike `detach()`, `.data` has its own version counter, so an update here does not mark the model's.
    views = {id(p): torch.nn.Parameter(p.data, requires_grad=False) for p in model.parameters()}
    own = copy.deepcopy(model, dict(views))
    narrow_parameters(own, dtype)
    for parameter in model.parameters():
        view = views[id(parameter)]
        view.data = view.data.to(device, copy=not consume and view.data_ptr() == parameter.data_ptr())
    return own.to(device).eval()
