"""What the shared suite does not reach: splits that need large inputs, and options that no op passes."""

import sys

import pytest
import torch
from oracles import assert_close, call, conform, each_dtype, run_python

from fastrl import ops
from fastrl.reference import logprobs as reference

on_triton = pytest.mark.parametrize("target", ["triton"], indirect=True)


def layer(rows, width, vocab, dtype=torch.float32):
    floats = (torch.randn(rows, width), torch.randn(vocab, width) / 2, torch.randn(vocab))
    return *(x.to(dtype).requires_grad_() for x in floats), torch.randint(vocab, (rows,))


@on_triton
def test_gradients_add_up_over_panels(target, monkeypatch):
    monkeypatch.setattr("fastrl_triton.linear_logprobs_backward.PANEL_ROWS", 16)
    monkeypatch.setattr("fastrl_triton.linear_logprobs_backward.PANEL_BYTES", 16 * 512 * 4)
    hidden, weight, bias, tokens = layer(21, 5, 1030)
    conform(target, ops.linear_logprobs_and_entropy, hidden, weight, tokens, bias=bias, ulps=64)


@on_triton
def test_several_tiles_in_a_split(target, monkeypatch):
    monkeypatch.setattr("fastrl_triton.linear_logprobs._LEAST_SPLITS", 2)
    monkeypatch.setattr("fastrl_triton.linear_logprobs.multiprocessors", lambda device: 1)
    monkeypatch.setattr("fastrl_triton.linear_logprobs._WAVES", 1)
    hidden, weight, bias, _ = (x.detach() for x in layer(4, 5, 850))
    tokens = torch.tensor([0, 383, 384, 849])
    conform(target, ops.linear_logprobs_and_entropy, hidden, weight, tokens, bias=bias, ulps=64)


@on_triton
def test_more_splits_than_one_merge_step(target):
    hidden, weight, bias, tokens = (x.detach() for x in layer(1, 2, 128 * 129 + 1))
    conform(target, ops.linear_logprobs_and_entropy, hidden, weight, tokens, bias=bias, ulps=64)


def test_a_product_over_more_than_one_group_of_tiles(kernels, device):
    from fastrl_triton.matmul import matmul

    a, b, out = torch.randn(600, 3), torch.randn(3, 130), torch.full((600, 130), torch.nan, device=device)
    matmul(a.to(device), b.to(device), out, accumulate=False, tf32=False)
    assert_close(out, a.double() @ b.double())


def test_small_float16_gradients_do_not_underflow(kernels, device):
    hidden, weight, _, tokens = (x.detach().to(device) for x in layer(3, 8, 200, torch.float16))
    logp, entropy, stats, grad = (torch.empty(shape, device=device) for shape in (3, 3, (3, 2), (200, 8)))
    inputs, upstream = (hidden, weight, None, tokens), torch.full_like(logp, 2.0**-30)
    kernels.linear_logprobs_forward(*inputs, logp, entropy, stats, 1.0, 0.0, False)
    kernels.linear_logprobs_backward(*inputs, entropy, stats, upstream, None, None, grad, None, 1.0, 0.0)
    exact = weight.double().requires_grad_()
    reference.linear_logprobs(hidden.double(), exact, None, tokens)[0].sum().backward()
    torch.testing.assert_close(grad.double() * 2**30, exact.grad, rtol=2e-3, atol=2e-3)


@each_dtype
@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_gradient_in_place_with_bad_and_skipped_tokens(kernels, device, dtype, softcap):
    logits = (3 * torch.randn(1, 6, 700, device=device)).to(dtype)
    tokens = torch.tensor([699, -100, 700, -1, 2**40, 2**32 + 5], device=device)
    exact, upstream = logits[0].double().requires_grad_(), torch.randn(2, 6, device=device)
    wanted = reference.logprobs(exact, tokens, 0.7, softcap, True)
    torch.autograd.backward(wanted, list(upstream.double()))

    logp, entropy, stats = (torch.empty(shape, device=device) for shape in (6, 6, (6, 2)))
    kernels.logprobs_forward(logits, tokens, logp, entropy, stats, 0.7, softcap, True)
    kernels.logprobs_backward(logits, tokens, entropy, stats, *upstream, logits, 0.7, softcap)
    for got, want in zip((logp, entropy, logits[0]), (*wanted, exact.grad), strict=True):
        assert_close(got, want)


def test_bad_tokens_in_the_fused_head(kernels, device):
    hidden, weight, bias, _ = (x.detach().to(device) for x in layer(5, 4, 150))
    tokens = torch.tensor([149, 150, -1, -(2**40), 2**32 + 5], device=device)
    logp, entropy, stats, grad = (torch.empty(shape, device=device) for shape in (5, 5, (5, 2), (5, 4)))
    inputs, upstream = (hidden, weight, bias, tokens), torch.ones_like(logp)
    kernels.linear_logprobs_forward(*inputs, logp, entropy, stats, 1.0, 0.0, False)
    kernels.linear_logprobs_backward(*inputs, entropy, stats, upstream, None, grad, None, None, 1.0, 0.0)
    assert logp.isnan().tolist() == [False, True, True, True, True]
    assert grad.any(1).tolist() == [True, False, False, False, False]


@on_triton
@each_dtype
def test_filter_floors_on_both_sides_of_zero(target, dtype):
    # A subnormal, except in bfloat16, whose subnormals the interpreter misreads.
    tiny = torch.finfo(dtype).tiny / (1 if dtype == torch.bfloat16 else 4)
    values = torch.tensor([2 * tiny, tiny, 0.0, -0.0, -tiny, -1.0, -torch.inf]).to(dtype)
    # One row for each k, with a draw that lands on the last token to survive.
    logits, top_k = values.expand(5, 7), torch.tensor([1, 2, 3, 5, 6])
    seeds = torch.arange(200)
    last = ops.sample(values.expand(200, 7), seed=seeds, backend="reference")[0] == 5
    seed = seeds[last][:1].expand(5)
    assert call(target, ops.sample, logits, top_k=top_k, seed=seed)[0].tolist() == [0, 1, 3, 4, 5]


def test_cpu_tensors_need_the_interpreter(kernels):
    source = "import os; os.environ['TRITON_INTERPRET'] = '0'; from fastrl.ops import backends; "
    assert "TRITON_INTERPRET=1" in run_python(source + "print(backends.obstacle('triton', 'cpu'))")
    assert "not mps" in kernels.obstacle("mps")


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "fastrl.ops.backends.triton", raising=False)
    with pytest.raises(ImportError, match="triton is not installed"):
        __import__("fastrl.ops.backends.triton")


def test_settings_that_no_check_has_seen_give_no_token(kernels, device):
    nan, inf = torch.nan, torch.inf
    settings = [[-1, 0, 1, 0], [nan, 0, 1, 0], [inf, 0, 1, 0], [1, 0, -1, 0], [1, 0, 1, 2], [1, 1, 1, 0]]
    logits = torch.arange(512.0, device=device).expand(6, 512) / 64
    tokens, seeds = torch.zeros(2, 6, dtype=torch.int64, device=device)
    logp = logits.new_empty(6)
    kernels.sample(logits, logits.new_tensor(settings), seeds, seeds, tokens, logp)
    assert tokens.tolist() == [-1, -1, -1, -1, -1, 511]
    assert logp.isnan().tolist() == [True] * 5 + [False]
