"""What the ops must not allocate, measured."""

import os
import sys

import pytest
import torch
from oracles import assert_close, free_gib, run_python

from fastrl import ops

MEASURE = """
import torch
from fastrl import ops

def peak():
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    with open("/proc/self/status") as status:
        return 1024 * int(status.read().split("VmHWM:")[1].split()[0])

def linear(rows):
    hidden, weight = (torch.randn(n, 16, device=device, requires_grad=True) for n in (rows, 32_768))
    tokens = torch.zeros(rows, dtype=torch.int64, device=device)
    sum(ops.linear_logprobs_and_entropy(hidden, weight, tokens, backend=backend)).sum().backward()

def growth(work):
    before = peak()
    work()
    return (peak() - before) / 2**29  # in units of the 4,096 x 32,768 float32 logits

linear(2)
print(growth(lambda: linear(4096)))
logits = torch.ones(2, 2049, 32_768, device=device)
tokens = torch.zeros(2, 2048, dtype=torch.int64, device=device)
print(growth(lambda: ops.logprobs(logits[:, :-1], tokens, backend=backend)))
print(growth(lambda: logits[:, :-1].contiguous()))
"""


@pytest.fixture(
    scope="module", params=[("cpu", "cpu"), ("triton", "cuda"), ("cuda", "cuda")], ids=lambda x: x[0]
)
def growth(request):
    backend, device = request.param
    if sys.platform != "linux" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"cannot measure {device} memory here")
    if reason := ops.backends.obstacle(backend, device):
        pytest.skip(reason)
    output = run_python(f"backend, device = {request.param}{MEASURE}")
    return dict(zip(["linear", "view", "copy"], map(float, output.split()), strict=True))


def test_linear_logprobs_never_holds_the_logits(growth):
    assert growth["linear"] < 0.6


def test_a_shifted_view_of_the_logits_is_not_copied(growth):
    assert growth["view"] < 0.05
    assert growth["copy"] > 0.8  # the gauge does see a copy


def test_the_reference_keeps_no_logits_for_backward():
    hidden, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (100, 1000))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        ops.linear_logprobs(hidden, weight, torch.zeros(100, dtype=torch.int64), backend="reference")
    assert max(saved) <= weight.numel()


def test_logits_of_more_than_two_billion_elements():
    """Rows from 14,135 on start past 2^31, in the gradient too."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not os.environ.get("FASTRL_FULL_SIZE"):
        pytest.skip("writes a 4 GiB gradient, which is slow on a CPU; set FASTRL_FULL_SIZE=1")
    if free_gib(device) < 8:
        pytest.skip("needs 8 GiB of free memory")
    logits = torch.empty(14_140, 151_936, dtype=torch.bfloat16, device=device)
    tokens = torch.full((14_140,), -100, device=device)  # skipped rows are never written, so take no memory
    logits[-8:], tokens[-8:] = torch.randn(8, 151_936), torch.randint(151_936, (8,))

    def last_rows(logits, tokens):
        logp = ops.logprobs(logits.requires_grad_(), tokens)
        return logp[-8:], torch.autograd.grad(logp.sum(), logits)[0][-8:].clone()

    alone = last_rows(logits[-8:].clone(), tokens[-8:])
    for actual, expected in zip(last_rows(logits, tokens), alone, strict=True):
        assert expected.any()
        assert_close(actual, expected, ulps=4, floor=0)
