import math

import pytest
import torch
from oracles import (
    LAYOUTS,
    assert_close,
    assert_rounds_to,
    call,
    conform,
    each_dtype,
    spread_past_int32,
)

from fastrl import ops

both_ops = pytest.mark.parametrize("op", [ops.logprobs, ops.logprobs_and_entropy], ids=["logp", "entropy"])


def inputs(*shape, dtype=torch.float32):
    return (3 * torch.randn(shape)).to(dtype), torch.randint(shape[-1], shape[:-1])


def check(target, logits, tokens, op=ops.logprobs_and_entropy, **options):
    return conform(target, op, logits.requires_grad_(), tokens, **options)


@each_dtype
@pytest.mark.parametrize(
    "vocab", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 63, 65, 255, 257, 1023, 2049, 8193]
)
def test_odd_vocabulary_sizes(target, vocab, dtype):
    logits, tokens = inputs(3, vocab, dtype=dtype)
    tokens[0], tokens[1] = 0, vocab - 1
    check(target, logits, tokens)
    check(target, logits, tokens, ops.logprobs)


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [(50_257, torch.float16), (151_936, torch.bfloat16), (262_144, torch.float32)],
    ids=str,
)
def test_real_vocabulary_sizes(target, vocab, dtype):
    logits, tokens = inputs(1 if target.emulated else 3, vocab, dtype=dtype)
    tokens[0] = vocab - 1
    check(target, logits, tokens, ulps=128)  # the rounding of so long a sum


def test_many_short_rows(target):
    check(target, *inputs(19 if target.emulated else 70_001, 5))  # more rows than a GPU grid's second axis


@both_ops
@pytest.mark.parametrize(
    "batch", [(), (1,), (2, 3), (2, 1, 3), (1, 2, 1, 2), (0,), (2, 0), (0, 2, 3)], ids=str
)
def test_any_batch_shape_including_empty(target, op, batch):
    check(target, *inputs(*batch, 11), op)


@each_dtype
@pytest.mark.parametrize("batch", [(3,), (2, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_logits_and_tokens(target, layout, batch, dtype):
    check(target, *map(LAYOUTS[layout], inputs(*batch, 70, dtype=dtype)))


@pytest.mark.parametrize("stored", [(1, 3, 37), (2, 1, 37), (2, 3, 1)], ids=str)
def test_expanded_logits_and_tokens(target, stored):
    check(target, torch.randn(stored).expand(2, 3, 37), torch.randint(37, (3,)).expand(2, 3))


def test_shifted_views_equal_their_dense_copies(target):
    logits, tokens = inputs(2, 5, 7)
    results = []
    for pack in (lambda x: x, torch.Tensor.contiguous):
        leaf = logits.to(target.device, copy=True).requires_grad_()
        logp = ops.logprobs(pack(leaf[:, :-1]), pack(tokens.to(target.device)[:, 1:]), backend=target.name)
        logp.sum().backward()
        results.append((logp, leaf.grad))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "vocabulary"])
def test_offsets_past_32_bits(target, axis):
    logits, tokens = inputs(3, 67, dtype=torch.bfloat16)
    tokens[-1] = 66
    check(target, spread_past_int32(logits, target.device, axis), tokens)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8], ids=str)
def test_narrow_token_dtypes(target, dtype):
    logits, tokens = inputs(3, 200)
    tokens[0] = 156  # -100 as a byte
    (logp, _), _ = check(target, logits, tokens.to(dtype))
    assert logp[0] < 0


@both_ops
@each_dtype
@pytest.mark.parametrize("temperature", [0.05, 0.7, 30.0])
def test_temperature(target, op, temperature, dtype):
    check(target, *inputs(3, 131, dtype=dtype), op, temperature=temperature, grad_floor=1 / temperature)


@each_dtype
def test_skipped_tokens_give_zero_whatever_their_logits_hold(target, dtype):
    logits, tokens = inputs(5, 37, dtype=dtype)
    logits[1], logits[2], logits[3, 5] = math.nan, -math.inf, math.inf
    tokens[:4] = -100
    (logp, entropy), (grad,) = check(target, logits, tokens)
    assert not any(x[:4].any() for x in (logp, entropy, grad))


@each_dtype
@pytest.mark.parametrize(("before", "after"), [(0, 0), (20_000, 0), (0, 20_000)])
def test_impossible_tokens_leave_entropy_and_gradient_finite(target, before, after, dtype):
    row = [-math.inf] * before + [-math.inf, 3, 3, -math.inf, 3] + [-math.inf] * after
    logits, tokens = torch.tensor([row], dtype=dtype, requires_grad=True), torch.tensor([before + 1])
    _, entropy = call(target, ops.logprobs_and_entropy, logits, tokens)
    assert_close(entropy, [math.log(3)])
    assert_close(torch.autograd.grad(entropy.sum(), logits)[0], torch.zeros(logits.shape))
    check(target, logits, tokens)


@both_ops
def test_scattered_impossible_tokens(target, op):
    logits, tokens = inputs(3, 301)
    logits[torch.rand(logits.shape) < 0.7] = -math.inf
    logits[2] = -math.inf
    logits.scatter_(1, tokens[:, None], 0.5)
    check(target, logits, tokens, op)


def test_an_impossible_token_scores_minus_infinity(target):
    (logp, _), _ = check(target, torch.tensor([[0.0, -math.inf, 1.0]]), torch.tensor([1]))
    assert logp.item() == -math.inf


@each_dtype
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_the_lowest_finite_logit_acts_as_a_mask(target, temperature, dtype):
    logits, tokens = inputs(2, 70, dtype=dtype)[0], torch.tensor([40, 69])
    logits[:, :40] = torch.finfo(dtype).min
    check(target, logits, tokens, temperature=temperature)

    # Times an upstream gradient above 1, such a logit overflows.
    _, entropy = call(target, ops.logprobs_and_entropy, logits, tokens, temperature=temperature)
    assert not torch.autograd.grad(4 * entropy.sum(), logits)[0][:, :40].any()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(("spread", "shift"), [(1, 3e4), (1, -3e4), (1e3, 0), (1e30, 0)])
def test_large_logits_lose_no_precision(target, spread, shift, temperature):
    logits, tokens = inputs(3, 259)
    check(target, logits * spread + shift, tokens, temperature=temperature)


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_a_maximum_that_moves_along_the_row(target, direction):
    check(target, direction * torch.linspace(-150, 150, 9001)[None], torch.tensor([4500]))


@each_dtype
@pytest.mark.parametrize("place", [0, 20, 36])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_row_gives_nan_for_that_row_only(target, poison, place, dtype):
    logits, tokens = inputs(3, 37, dtype=dtype)
    logits[1, place], tokens[1] = poison, 7
    logits.requires_grad_()
    logp, entropy = call(target, ops.logprobs_and_entropy, logits, tokens)
    assert logp.isnan().tolist() == entropy.isnan().tolist() == [False, True, False]

    (grad,) = torch.autograd.grad((logp + entropy)[::2].sum(), logits)
    assert grad.isfinite().all()
    assert grad.any(1).tolist() == [True, False, True]


def test_a_row_with_no_possible_token_gives_nan(target):
    logits = torch.full((1, 19), -math.inf)
    assert all(x.isnan() for x in call(target, ops.logprobs_and_entropy, logits, torch.tensor([3])))


def test_half_precision_logits_give_float32_logprobs(target):
    logp = call(target, ops.logprobs, torch.zeros(1, 151_936, dtype=torch.bfloat16), torch.tensor([9]))
    assert logp.dtype == torch.float32
    assert_close(logp, [-math.log(151_936)], ulps=4)


def test_tiny_probabilities_keep_their_relative_precision_in_the_gradient(target):
    logits = torch.linspace(0, -60, 1001)[None].requires_grad_()
    call(target, ops.logprobs, logits, torch.tensor([0])).backward(torch.ones(1))
    expected = -logits.detach().double().softmax(1)
    torch.testing.assert_close(logits.grad[:, 1:].double(), expected[:, 1:], rtol=2e-5, atol=0)


def test_worked_example(target):
    logits = torch.tensor([2.0, 1.0, 0.0], requires_grad=True)
    logp, entropy = call(target, ops.logprobs_and_entropy, logits, torch.tensor(0))
    assert_rounds_to(torch.stack([logp, entropy]), [-0.4076, 0.8324])
    assert_rounds_to(torch.autograd.grad(logp, logits)[0], [0.3348, -0.2447, -0.0900])


def test_backward_runs_twice_and_leaves_the_upstream_gradient_alone(target):
    logits, tokens = inputs(3, 37)
    logp = call(target, ops.logprobs, logits.requires_grad_(), tokens)
    upstream = torch.tensor([1.0, 9.0, -2.0, 9.0, 3.0])[::2]
    first, second = (torch.autograd.grad(logp, logits, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert upstream.tolist() == [1, -2, 3]
    assert_close(first, upstream[:, None] * (torch.eye(37)[tokens] - logits.double().softmax(1)))
