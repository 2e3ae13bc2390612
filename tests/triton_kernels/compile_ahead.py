"""Compiles what the launchers would launch on a GPU, with no GPU: `python compile_ahead.py 90 [usual]`.

Prints one JSON line for each variant of each kernel. It needs a process of its own, without the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from fastrl_triton import launch
from triton.backends.compiler import GPUTarget

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
VOCAB = 151_936

# Tensors with shapes and strides and no memory.
empty = partial(torch.empty, device="meta")
ints, longs = partial(empty, dtype=torch.int32), partial(empty, dtype=torch.int64)


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def logprobs(kernels, dtype, vocab=VOCAB, full=True):
    logits, rows, stats = empty(4, 100, vocab, dtype=dtype)[:, :-1], empty(396), empty(396, 2)
    settings = (1.0, 30.0 if dtype == F32 else 0.0)
    kernels.logprobs_forward(logits, longs(396), rows, rows, stats, *settings, full)
    grad = empty(logits.shape, dtype=dtype)
    kernels.logprobs_backward(logits, longs(396), rows, stats, rows, rows if full else None, grad, *settings)


def linear_logprobs(kernels, dtype, weight_dtype=None, full=False):
    hidden, weight = empty(4096, 1536, dtype=dtype), empty(32_768, 1536, dtype=weight_dtype or dtype)
    bias, rows, stats = empty(32_768) if full else None, empty(4096), empty(4096, 2)
    inputs, settings = (hidden, weight, bias, longs(4096)), (1.0, 30.0 if full else 0.0)
    kernels.linear_logprobs_forward(*inputs, rows, rows, stats, *settings, True)
    grads = (empty(hidden.shape), empty(weight.shape), bias)
    kernels.linear_logprobs_backward(*inputs, rows, stats, rows, rows if full else None, *grads, *settings)


def per_token(kernels, length, full):
    x, rows = empty(8, length), empty(8)
    extra, mask = (x, empty(8, length, dtype=torch.bool)) if full else (None, None)
    kernels.gae(x, extra, mask, longs(8, length) if full else None, rows if full else None, x, x, 1.0, 0.95)
    inputs = (x, x, x if full else rows[:, None], extra, extra, mask)
    kernels.policy_loss(*inputs, rows, empty(8, 5), x, 0.2, 0.2, 3.0, 0.1, 3, full)
    kernels.value_loss(x, x, x, mask, rows, empty(8, 2), x, 0.2)


def sample(kernels, dtype, vocab):
    kernels.sample(empty(64, vocab, dtype=dtype), empty(64, 4), longs(64), longs(64), longs(64), empty(64))


def paged(kernels, dtype, head_size, ratio=7, groups=32):
    q, cache = empty(64, 2 * ratio, head_size, dtype=dtype), empty(99, 2, 16, head_size, dtype=dtype)
    qkv, norm = empty(64, 2 * ratio + 4, head_size, dtype=dtype), empty(head_size) if groups else None
    kernels.append_kv(qkv, empty(99, head_size), ints(64), ints(64), norm, norm, cache, cache, q, 1e-6)
    table = ints(64, 256 if groups else 8)
    kernels.paged_attention(q, cache, cache, table, ints(64), ints(64), ints(64), ints(groups, 2), q, 0)
    many, rows = empty(512, *q.shape[1:], dtype=dtype), ints(512)  # and so not split
    kernels.paged_attention(many, cache, cache, table, rows, rows, rows, ints(groups, 2), many, 0)
    kernels.prefill_attention(q, cache, cache, table, ints(64), ints(64), ints(9, 2), q, 0)


def other_attention(kernels):
    """Gates, heads that only partly rotate, and sinks."""
    q, cache = empty(64, 8, 64, dtype=BF16), empty(99, 2, 16, 64, dtype=BF16)
    rows, norm, table = ints(64), empty(64), ints(64, 256)
    kernels.append_kv(
        empty(64, 20, 64, dtype=BF16), empty(99, 16), rows, rows, norm, norm, cache, cache, q, 1e-6
    )
    kernels.paged_attention(q, cache, cache, table, rows, rows, rows, ints(0, 2), q, 128, 0.1, empty(8))
    kernels.prefill_attention(q, cache, cache, table, rows, rows, ints(9, 2), q, 128, 0.1, empty(8))


def delta_step(kernels):
    half = partial(empty, dtype=BF16)
    weights, memory = (
        (empty(6144, 4), empty(16), empty(16), empty(128)),
        (empty(9, 16, 128, 128), empty(9, 3, 6144)),
    )
    kernels.delta_step(
        half(128, 8224), *weights, ints(128), ints(65, 5), *memory, half(128, 6144), half(128, 2048), 1e-6
    )


def expert_step(kernels, dtype, rows, adapted=False):
    x, groups, weights = partial(empty, dtype=dtype), (ints(128, rows), ints(128)), empty(rows, 8)
    kernels.route_rows(x(rows, 128), ints(rows), ints(rows, 48, 8)[:, 1], weights, *groups, True)
    extras = (x(128, 1536), x(8 * rows, 8), x(128, 1536, 8)) if adapted else (None, None, None)
    weight = x(128, 2048, 1536).mT if adapted else x(128, 1536, 2048)
    kernels.expert_product(x(rows, 2048), weight, *extras, *groups, x(8 * rows, 1536))
    kernels.mix_experts(x(rows, 8, 2048), weights, x(rows, 1) if adapted else None, x(rows, 2048))


def tree(kernels, dtype, head_size, window=0):
    q, k = empty(999, 8, head_size, dtype=dtype), empty(999, 2, head_size, dtype=dtype)
    inputs = (q, k, k, ints(999), ints(999), q, empty(8, 999))
    kernels.tree_attention_forward(*inputs, window)
    kernels.tree_attention_backward(*inputs, q, q, k, k, window)


def layer(kernels, dtype, width=2048, head_size=128, full=True):
    x, half, gain = empty(999, width), empty(999, width, dtype=dtype), empty(width)
    some = (lambda tensor: tensor) if full else (lambda tensor: None)
    kernels.add_norm_forward(x, some(half), gain, some(x), half, 1e-6)
    kernels.add_norm_backward(x, gain, half, x, x, half, some(half), some(gain), 1e-6)
    gate_up, gated = empty(999, 6 * width, dtype=dtype), empty(999, 3 * width, dtype=dtype)
    kernels.swiglu_forward(gate_up, gated)
    kernels.swiglu_backward(gate_up, gated, gate_up, some(gated))
    qkv, norm = empty(999, 32, head_size, dtype=dtype), some(empty(head_size))
    inputs = (qkv, empty(999, head_size), norm, norm)
    kernels.norm_rope_forward(*inputs, empty(999, 24, head_size, dtype=dtype), 16, 1e-6)
    kernels.norm_rope_backward(*inputs, qkv, some(empty(2, head_size)), 16, 1e-6)
    out = empty(999, width if full else 2 * width, dtype=BF16)[:, :width]
    kernels.narrow(x, out, ints(2 * 131_071), 5, 1.0)


def experts(kernels, dtype):
    tokens, pairs, order, starts = (
        empty(999, 2048, dtype=dtype),
        empty(7992, 1536, dtype=dtype),
        ints(7992),
        ints(129),
    )
    weight = empty(128, 1536, 2048, dtype=dtype)
    kernels.grouped_product(tokens, order, weight, starts, pairs, None, True)
    kernels.grouped_product(pairs, None, weight.mT, starts, empty(999, 2048), order, True)
    kernels.grouped_gradient(pairs, None, tokens, order, starts, empty(weight.shape), True)


def delta_net(kernels, dtype):
    x, read, taps = empty(999, 8192, dtype=dtype), empty(999, 32, 128, dtype=dtype), empty(4, 8192)
    kernels.tree_conv_forward(x, taps, ints(999, 4), x)
    kernels.tree_conv_backward(x, taps, ints(999, 4), ints(9), x, x, taps)
    gates, gate, gain = empty(999, 32), x[:, :4096], empty(128)
    kernels.delta_rule_forward(x, gates, gates, ints(40, 4), ints(3), read, 16)
    kernels.delta_rule_backward(x, gates, gates, ints(40, 4), ints(3), read, x, gates, gates, 16)
    kernels.gated_norm_backward(read, gate, gain, read, read, gate, read, gain, 1e-6)


# A model's usual shapes.
USUAL = {
    "logprobs": partial(logprobs, dtype=BF16),
    "linear_logprobs": partial(linear_logprobs, dtype=BF16),
    "per_token": partial(per_token, length=4096, full=True),
    "sample": partial(sample, dtype=BF16, vocab=VOCAB),
    "paged": partial(paged, dtype=BF16, head_size=128),
    "delta_step": delta_step,
    "expert_step": partial(expert_step, dtype=BF16, rows=64),
    "tree": partial(tree, dtype=BF16, head_size=128),
    "layer": partial(layer, dtype=BF16),
    "experts": partial(experts, dtype=BF16),
    "delta_net": partial(delta_net, dtype=BF16),
}
# The other branches, and the tiles that need the most shared memory.
OTHER = {
    "logprobs-capped": partial(logprobs, dtype=F32, vocab=1001, full=False),
    "logprobs-one": partial(logprobs, dtype=F16, vocab=1),
    "linear_logprobs-float16": partial(linear_logprobs, dtype=F16, full=True),
    "linear_logprobs-mixed": partial(linear_logprobs, dtype=BF16, weight_dtype=F32),
    "per_token-bare": partial(per_token, length=1, full=False),
    "sample-float32": partial(sample, dtype=F32, vocab=262_144),
    "sample-one": partial(sample, dtype=F16, vocab=1),
    "paged-256": partial(paged, dtype=BF16, head_size=256),
    "paged-ungrouped": partial(paged, dtype=F16, head_size=6, ratio=1, groups=0),
    "paged-float32-256": partial(paged, dtype=F32, head_size=256),
    "paged-gates-sinks": other_attention,
    "expert_step-prefill": partial(expert_step, dtype=BF16, rows=2048, adapted=True),
    "layer-odd": partial(layer, dtype=F16, width=39, head_size=6, full=False),
    "tree-window": partial(tree, dtype=F16, head_size=80, window=512),
    "tree-256": partial(tree, dtype=BF16, head_size=256),
    "tree-float32-256": partial(tree, dtype=F32, head_size=256),
}


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = compiled.asm["ptx"]
    return {
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg", ptx)),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(capability, which="all"):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    variants, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}".removeprefix("fastrl_triton.")
        variants[run(kernel, *args, warmup=True, **options)] = name

    triton.JITFunction.run = compile_only
    launch.multiprocessors = lambda device: 132
    from fastrl.ops.backends import triton as kernels  # only now, so that it picks up the count

    for name, case in {"usual": USUAL, "all": USUAL | OTHER}[which].items():
        variants.clear()
        case(kernels)
        for compiled, kernel in variants.items():
            print(json.dumps({"case": name, "usual": name in USUAL, "kernel": kernel, **resources(compiled)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
