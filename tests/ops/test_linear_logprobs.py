import math

import pytest
import torch
from oracles import LAYOUTS, assert_close, call, conform, each_dtype, spread_past_int32

from fastrl import ops

both_ops = pytest.mark.parametrize(
    "op", [ops.linear_logprobs, ops.linear_logprobs_and_entropy], ids=["logp", "entropy"]
)


def inputs(batch, width, vocab, dtype=torch.float32):
    hidden, weight = torch.randn(*batch, width), torch.randn(vocab, width) * 2 / width**0.5
    return hidden.to(dtype), weight.to(dtype), torch.randn(vocab).to(dtype), torch.randint(vocab, batch)


def check(target, hidden, weight, bias, tokens, op=ops.linear_logprobs_and_entropy, slack=1, **options):
    floats = [x.requires_grad_() for x in (hidden, weight, bias) if x is not None]
    # Tensor cores take the gradient of the logits in the inputs' dtype.
    coarsest = max(torch.finfo(x.dtype).eps for x in floats) / torch.finfo(torch.float32).eps
    return conform(
        target, op, hidden, weight, tokens, bias=bias, ulps=64, grad_ulps=64 * slack + coarsest, **options
    )


@each_dtype
@pytest.mark.parametrize(
    ("rows", "width", "vocab"),
    [(1, 1, 1), (2, 3, 2), (3, 7, 17), (5, 16, 64), (17, 33, 129), (4, 130, 255), (3, 9, 1025), (67, 8, 33)],
)
def test_odd_sizes(target, rows, width, vocab, dtype):
    hidden, weight, bias, tokens = inputs((rows,), width, vocab, dtype)
    tokens[0], tokens[-1] = 0, vocab - 1
    check(target, hidden, weight, bias, tokens)
    check(target, hidden, weight, None, tokens, ops.linear_logprobs)


def test_many_tiles_of_rows_and_vocabulary(target):
    rows, vocab = (131, 521) if target.emulated else (1031, 4099)
    hidden, weight, bias, tokens = inputs((rows,), 12, vocab)
    tokens[::7] = -100
    check(target, hidden, weight, bias, tokens)


def test_a_real_hidden_size(target):
    check(target, *inputs((3,), 576 if target.emulated else 4096, 70))


def test_the_largest_vocabulary(target):
    vocab = 8209 if target.emulated and target.name == "triton" else 262_144  # a small tile at a time
    hidden, weight, bias, tokens = inputs((2,), 4, vocab)
    tokens[0] = vocab - 1
    check(target, hidden, weight, bias, tokens, slack=128)  # a float32 matrix product over 262,144 terms


@both_ops
@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_batch_shape_including_empty(target, op, batch):
    check(target, *inputs(batch, 6, 21), op)


@each_dtype
@pytest.mark.parametrize("batch", [(5,), (2, 3)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout, batch, dtype):
    check(target, *map(LAYOUTS[layout], inputs(batch, 18, 37, dtype)))


def test_expanded_inputs(target):
    hidden, weight, bias, tokens = inputs((4,), 9, 37)
    check(target, hidden[:1].expand(4, 9), weight[:, :1].expand(37, 9), bias[:1].expand(37), tokens)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("which", [0, 1], ids=["hidden", "weight"])
def test_offsets_past_32_bits(target, which, axis):
    tensors = list(inputs((3,), 8, 19, torch.bfloat16))
    tensors[which] = spread_past_int32(tensors[which], target.device, axis)
    check(target, *tensors)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.bfloat16, torch.float16),
        (torch.float16, torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_mixed_dtypes(target, dtypes):
    *floats, tokens = inputs((5,), 18, 37)
    check(target, *(x.to(dtype) for x, dtype in zip(floats, dtypes, strict=True)), tokens.int())


@both_ops
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"logit_scale": 0.125},
        {"softcap": 30.0},
        {"softcap": 0.05},
        {"softcap": 5000.0},  # a tanh written with exp cancels near 0
        {"temperature": 1.7, "logit_scale": 2.5, "softcap": 4.0},
    ],
    ids=str,
)
def test_options(target, op, options):
    check(target, *inputs((5,), 18, 75), op, **options)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2), (1, 2), ()], ids=str)
def test_frozen_inputs(target, trained):
    hidden, weight, bias, tokens = inputs((5,), 18, 37)
    for index in trained:
        (hidden, weight, bias)[index].requires_grad_()
    conform(target, ops.linear_logprobs_and_entropy, hidden, weight, tokens, bias=bias, ulps=64)


@each_dtype
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_skipped_tokens_give_zero_whatever_their_hidden_states_hold(target, softcap, dtype):
    hidden, weight, bias, tokens = inputs((5,), 18, 37, dtype)
    hidden[0], hidden[1, 3], tokens[:3] = math.nan, math.inf, -100
    outputs, grads = check(target, hidden, weight, bias, tokens, softcap=softcap)
    assert not any(x[:3].any() for x in (*outputs, grads[0]))
    assert all(grad.isfinite().all() for grad in grads)


def test_every_token_skipped(target):
    hidden, weight, bias, tokens = inputs((3,), 6, 21)
    outputs, grads = check(target, hidden, weight, bias, tokens.fill_(-100))
    assert not any(x.any() for x in (*outputs, *grads))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_nan_row_that_the_loss_discards_reaches_no_gradient(target, softcap):
    hidden, weight, bias, tokens = inputs((3,), 18, 37)
    hidden[1, 4] = math.nan
    leaves = [x.requires_grad_() for x in (hidden, weight, bias)]
    logp = call(target, ops.linear_logprobs, hidden, weight, tokens, bias=bias, softcap=softcap)
    assert logp.isnan().tolist() == [False, True, False]

    clean = call(target, ops.linear_logprobs, hidden[::2], weight, tokens[::2], bias=bias, softcap=softcap)
    grads = (torch.autograd.grad(loss, leaves) for loss in (logp[::2].sum(), clean.sum()))
    for grad, expected in zip(*grads, strict=True):
        assert_close(grad, expected)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_bias_of_minus_infinity_over_whole_leading_tiles(target, softcap):
    banned = 600 if target.emulated else 20_000
    hidden, weight, bias, _ = inputs((2,), 6, banned + 9)
    bias[:banned] = -math.inf
    _, grads = check(target, hidden, weight, bias, torch.tensor([banned, banned + 8]), softcap=softcap)
    assert all(grad.isfinite().all() for grad in grads)


def test_large_logits(target):
    # Small integers multiply exactly, so the tolerance need not grow with the logits.
    hidden, weight = torch.randint(-3, 4, (4, 8)).float(), torch.randint(-2, 3, (150, 8)).float()
    check(target, hidden, weight, torch.full((150,), 30_000.0), torch.randint(150, (4,)), temperature=0.7)
