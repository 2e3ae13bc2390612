"""The Triton kernels: every protocol of `interface`, and attention over packed trees."""

import importlib.util

import torch

if importlib.util.find_spec("triton") is None:
    raise ImportError("triton is not installed; on Linux, `pip install triton` provides it")

from fastrl_triton.add_norm import add_norm_backward, add_norm_forward
from fastrl_triton.append_kv import append_kv
from fastrl_triton.delta_net import (
    gated_norm_backward,
    gated_norm_forward,
    tree_conv_backward,
    tree_conv_forward,
)
from fastrl_triton.delta_rule import delta_rule_backward, delta_rule_forward
from fastrl_triton.delta_step import delta_step
from fastrl_triton.expert_step import expert_product, mix_experts, route_rows
from fastrl_triton.experts import grouped_gradient, grouped_product
from fastrl_triton.gae import gae
from fastrl_triton.launch import INTERPRETED
from fastrl_triton.linear_logprobs import linear_logprobs_forward
from fastrl_triton.linear_logprobs_backward import linear_logprobs_backward
from fastrl_triton.logprobs import logprobs_backward, logprobs_forward
from fastrl_triton.norm_rope import norm_rope_backward, norm_rope_forward
from fastrl_triton.paged_attention import paged_attention, prefill_attention
from fastrl_triton.policy_loss import policy_loss
from fastrl_triton.rounding import narrow
from fastrl_triton.sample import sample
from fastrl_triton.swiglu import swiglu_backward, swiglu_forward
from fastrl_triton.tree_attention import tree_attention_forward
from fastrl_triton.tree_attention_backward import tree_attention_backward
from fastrl_triton.value_loss import value_loss

__all__ = [
    "add_norm_backward",
    "add_norm_forward",
    "append_kv",
    "delta_rule_backward",
    "delta_rule_forward",
    "delta_step",
    "expert_product",
    "gae",
    "gated_norm_backward",
    "gated_norm_forward",
    "grouped_gradient",
    "grouped_product",
    "linear_logprobs_backward",
    "linear_logprobs_forward",
    "logprobs_backward",
    "logprobs_forward",
    "mix_experts",
    "narrow",
    "norm_rope_backward",
    "norm_rope_forward",
    "obstacle",
    "paged_attention",
    "policy_loss",
    "prefill_attention",
    "route_rows",
    "sample",
    "swiglu_backward",
    "swiglu_forward",
    "tree_attention_backward",
    "tree_attention_forward",
    "tree_conv_backward",
    "tree_conv_forward",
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
