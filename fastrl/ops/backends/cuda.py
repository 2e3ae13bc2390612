"""The kernels in csrc/cuda: `interface.Kernels` and `interface.PagedKernels`."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrl.ops.backends import cuda_linear

try:
    _native: Any = importlib.import_module("fastrl._cuda")
except ModuleNotFoundError as error:
    raise ImportError(
        "the CUDA kernels were not built: reinstall fastrl with nvcc on PATH or in CUDA_HOME, and with "
        "FASTRL_CUDA_ARCHS set to your GPU's compute capability to see why a build fails"
    ) from error


def obstacle(device: str) -> str | None:
    if device != "cuda":
        return f"the CUDA kernels take CUDA tensors, not {device} ones"
    if reason := _native.obstacle():
        return reason
    return None if torch.version.cuda else "this build of torch has no CUDA"


def _launch(kernel: Callable[..., None], first: Tensor, *args: Any) -> None:
    """Queues `kernel` on the current stream of the device that holds `first`."""
    index = first.get_device()
    if index < 0:
        raise ValueError(obstacle(first.device.type))
    # torch's guard, unlike cudaSetDevice, makes no context on the device that it goes back to.
    with torch.cuda.device(index):
        kernel(torch._C._cuda_getCurrentRawStream(index), first, *args)


def _queued(kernel: Callable[..., None]) -> Callable[..., None]:
    return lambda *args: _launch(kernel, *args)


logprobs_forward = _queued(_native.logprobs_forward)
gae = _queued(_native.gae)
policy_loss = _queued(_native.policy_loss)
value_loss = _queued(_native.value_loss)
sample = _queued(_native.sample)
append_kv = _queued(_native.append_kv)
linear_logprobs_forward = partial(cuda_linear.forward, logprobs_forward)
linear_logprobs_backward = partial(cuda_linear.backward, _queued(_native.logprobs_backward))


def logprobs_backward(logits: Tensor, *args: Any) -> None:
    _launch(_native.logprobs_backward, logits, *args, 0, logits.shape[2])


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    shared_pages: Tensor,
    groups: Tensor,
    out: Tensor,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    scratch = q.new_empty(_native.paged_attention_scratch(q, keys, page_table, groups), dtype=torch.float32)
    rows = (sequences, positions, shared_pages)
    scoring = (window, q.shape[2] ** -0.5 if scale is None else scale, sinks)
    _launch(_native.paged_attention, q, keys, values, page_table, *rows, groups, out, scratch, *scoring)
