import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastrl.integrations import trl as ours

theirs = pytest.importorskip("trl.trainer.utils", reason="trl is not installed: run tests/peers.sh")

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
seeds = st.integers(0, 1000)
shapes = st.lists(st.integers(1, 7), min_size=2, max_size=4)


def value_and_gradient(function, logits, *arguments):
    result = function(logits, *arguments)
    upstream = torch.linspace(-1, 2, result.numel()).view(result.shape)
    return result, torch.autograd.grad(result, logits, upstream)


@pytest.mark.parametrize("name", ["selective_log_softmax", "entropy_from_logits"])
def test_signatures(same_signature, name):
    assert same_signature(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize("picks", [(), (1,), (3,)])
@given(seed=seeds, shape=shapes, temperature=st.sampled_from([1.0, 0.6]), masked=st.booleans())
def test_selective_log_softmax(picks, seed, shape, temperature, masked):
    torch.manual_seed(seed)
    logits, index = (3 * torch.randn(shape)).requires_grad_(), torch.randint(shape[-1], (*shape[:-1], *picks))
    mask = torch.randint(2, (*shape[:-1], *[1] * len(picks))) if masked else None
    inputs = (logits, index, temperature, mask)
    expected = value_and_gradient(theirs.selective_log_softmax, *inputs)
    assert_close(value_and_gradient(ours.selective_log_softmax, *inputs), expected, **CLOSE)


@given(seed=seeds, shape=shapes)
def test_entropy(seed, shape):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(shape)).requires_grad_()
    expected = value_and_gradient(theirs.entropy_from_logits, logits)
    assert_close(value_and_gradient(ours.entropy_from_logits, logits), expected, **CLOSE)


def test_forbidden_tokens(kernel_calls):
    logits = torch.tensor([[-torch.inf, 1.0, 2.0, -torch.inf]] * 2, requires_grad=True)
    index = torch.tensor([[0, 2], [3, 0]])
    assert_close(ours.selective_log_softmax(logits, index), theirs.selective_log_softmax(logits, index))
    expected = value_and_gradient(lambda x: theirs.entropy_from_logits(x[:, 1:3]), logits)
    assert_close(value_and_gradient(ours.entropy_from_logits, logits), expected)
    assert kernel_calls == ["logprobs_forward", "logprobs_forward", "logprobs_backward"]


def test_half_precision_logits_give_float32():
    logits, index = torch.randn(2, 3, 500).bfloat16(), torch.randint(500, (2, 3, 4))
    for picks in (index, index[..., 0]):
        assert_close(
            ours.selective_log_softmax(logits, picks), theirs.selective_log_softmax(logits.float(), picks)
        )


def test_temperature_must_be_positive():
    for module in (ours, theirs):
        with pytest.raises(ValueError, match="temperature"):
            module.selective_log_softmax(torch.ones(2, 3), torch.tensor([0, 1]), 0.0)
