"""The Triton kernels: `interface.Kernels`, `interface.PagedKernels` and attention over packed trees."""

import importlib.util

import torch

if importlib.util.find_spec("triton") is None:
    raise ImportError("triton is not installed; on Linux, `pip install triton` provides it")

from fastrl_triton.append_kv import append_kv
from fastrl_triton.gae import gae
from fastrl_triton.launch import INTERPRETED
from fastrl_triton.linear_logprobs import linear_logprobs_forward
from fastrl_triton.linear_logprobs_backward import linear_logprobs_backward
from fastrl_triton.logprobs import logprobs_backward, logprobs_forward
from fastrl_triton.paged_attention import paged_attention
from fastrl_triton.policy_loss import policy_loss
from fastrl_triton.sample import sample
from fastrl_triton.tree_attention import tree_attention_forward
from fastrl_triton.tree_attention_backward import tree_attention_backward
from fastrl_triton.value_loss import value_loss

__all__ = [
    "append_kv",
    "gae",
    "linear_logprobs_backward",
    "linear_logprobs_forward",
    "logprobs_backward",
    "logprobs_forward",
    "obstacle",
    "paged_attention",
    "policy_loss",
    "sample",
    "tree_attention_backward",
    "tree_attention_forward",
    "value_loss",
]


def obstacle(device: str) -> str | None:
    if device == "cpu" and INTERPRETED:
        return None
    if device == "cpu":
        return "Triton runs on CPU tensors only if TRITON_INTERPRET=1 is set before triton is imported"
    if device != "cuda":
        return f"Triton kernels need CUDA tensors, not {device} tensors"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability()
    return f"the Triton kernels need sm_80 or later, not sm_{major}{minor}" if major < 8 else None
