"""Paths that only the CUDA backend has, at the sizes that reach them: on a GPU, or under the shim."""

import pytest
import torch
from oracles import assert_close, call, conform, each_dtype, filtered_distribution

from fastrl import ops
from fastrl.ops import backends
from fastrl.ops.backends import cuda_linear
from fastrl.reference.sample import uniform

pytestmark = pytest.mark.parametrize("target", ["cuda"], indirect=True)


def test_more_blocks_than_one_launch_takes(target):
    conform(
        target,
        ops.value_loss,
        torch.randn(2**16 + 3, 1).requires_grad_(),
        *torch.randn(2, 2**16 + 3, 1),
        grad_floor=0,
    )


@pytest.mark.parametrize("steps", [300, 2049, 6148])
def test_gae_across_warps_and_sweeps(target, steps):
    rewards, values, draws = torch.rand(3, 2, steps)
    options = {"gamma": 0.9999, "lam": 0.999, "dones": draws < 0.001, "bootstrap": torch.randn(2)}
    conform(target, ops.gae, rewards, values, draws < 0.8, **options)


@each_dtype
def test_where_a_row_lies_changes_no_bit(target, dtype):
    # With an odd size, the copies of the row start at every alignment.
    logits = torch.randn(9001).to(dtype).repeat(8, 1).to(target.device).requires_grad_()
    tokens = torch.full((8,), 9000, device=target.device)
    logp, entropy = ops.logprobs_and_entropy(logits, tokens, backend="cuda")
    (grad,) = torch.autograd.grad((logp + entropy).sum(), logits)
    for result in (logp, entropy, grad):
        assert torch.equal(result, result[:1].expand_as(result))


@each_dtype
@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_the_gradient_can_overwrite_the_logits(target, dtype, softcap):
    kernels = backends.kernels("cuda")
    logits = torch.randn(1, 3, 9001).to(target.device, dtype)
    tokens = torch.tensor([0, -100, 9000], device=target.device)
    logp, entropy, *upstream = torch.randn(4, 3, device=target.device)
    stats, apart = logp.new_empty(3, 2), torch.empty_like(logits)
    kernels.logprobs_forward(logits, tokens, logp, entropy, stats, 0.7, softcap, True)
    for grad in (apart, logits):
        kernels.logprobs_backward(logits, tokens, entropy, stats, *upstream, grad, 0.7, softcap)
    assert apart[0, 0].any()
    assert torch.equal(logits, apart)


def test_a_token_out_of_range_gives_nan_and_no_gradient(target):
    kernels = backends.kernels("cuda")
    logits = torch.randn(1, 4, 40, device=target.device)
    tokens = torch.tensor([-1, 40, 2**40, 39], device=target.device)
    logp, entropy, stats = logits.new_empty(4), logits.new_empty(4), logits.new_empty(4, 2)
    kernels.logprobs_forward(logits, tokens, logp, entropy, stats, 1.0, 0.0, False)
    kernels.logprobs_backward(logits, tokens, entropy, stats, torch.ones_like(logp), None, logits, 1.0, 0.0)
    assert logp.isnan().tolist() == [True, True, True, False]
    assert logits[0].any(1).tolist() == [False, False, False, True]


@each_dtype
def test_linear_logprobs_over_many_tiles(target, dtype, monkeypatch):
    monkeypatch.setattr(cuda_linear, "TILE_LOGITS", 700)
    monkeypatch.setattr(cuda_linear, "TILE_ROWS", 10)
    hidden, weight, bias = (torch.randn(n).to(dtype).requires_grad_() for n in [(23, 6), (301, 6), (301,)])
    tokens = torch.randint(301, (23,))
    tokens[:4] = torch.tensor([-100, 40, 69, 70])  # 40 is 100 before a tile's start, and 70 is at one
    coarse = 64 + torch.finfo(dtype).eps / torch.finfo(torch.float32).eps
    conform(
        target, ops.linear_logprobs_and_entropy, hidden, weight, tokens, bias=bias, ulps=64, grad_ulps=coarse
    )


def test_tiny_float16_gradients_do_not_vanish(target):
    hidden, weight, tokens = (
        torch.randn(4, 8).half(),
        torch.randn(999, 8).half() / 4,
        torch.randint(999, (4,)),
    )

    def bias_gradient(backend):
        bias = torch.zeros(999, device=target.device, requires_grad=True)
        inputs = (x.to(target.device) for x in (hidden, weight, tokens))
        (ops.linear_logprobs(*inputs, bias=bias, backend=backend).sum() * 1e-7).backward()
        return bias.grad

    torch.testing.assert_close(bias_gradient("cuda"), bias_gradient("reference"), rtol=2e-3, atol=0)


@each_dtype
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 20},
        {"top_k": 3000, "top_p": 0.7},
        {"top_k": 9000},
        {"top_p": 0.3},
        {"top_p": 0.5, "temperature": 0.2},
    ],
    ids=str,
)
def test_sampling_with_candidates_that_fit_shared_memory_or_do_not(target, dtype, settings):
    logits, draws = torch.randn(12_001).to(dtype), 12
    tokens, _ = call(target, ops.sample, logits.repeat(draws, 1), seed=3, **settings)
    probabilities = filtered_distribution(logits, **settings)
    drawn = uniform(torch.tensor(3), torch.arange(draws))
    assert torch.equal(tokens, torch.searchsorted(probabilities.cumsum(0), drawn, right=True))


def test_settings_that_no_check_has_seen_give_no_token(target):
    nan, inf = torch.nan, torch.inf
    settings = [[-1, 0, 1, 0], [nan, 0, 1, 0], [inf, 0, 1, 0], [1, 0, nan, 0], [1, 0, 1, 2], [1, 1, 1, 0]]
    logits = torch.arange(50.0, device=target.device).expand(6, 50)
    tokens, seeds = torch.zeros(2, 6, dtype=torch.int64, device=target.device)
    logp = logits.new_empty(6)
    backends.kernels("cuda").sample(logits, logits.new_tensor(settings), seeds, seeds, tokens, logp)
    assert tokens.tolist() == [-1, -1, -1, -1, -1, 49]
    assert_close(logp, [nan] * 5 + [logits[0].double().log_softmax(0)[49].item()])
