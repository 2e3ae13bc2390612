from importlib import metadata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastrl.integrations import openrlhf as ours

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
seeds = st.integers(0, 1000)


@given(
    seed=seeds,
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=3),
    temperature=st.sampled_from([1.0, 0.6]),
)
def test_log_probs(openrlhf, seed, shape, temperature):
    torch.manual_seed(seed)
    logits, labels = (3 * torch.randn(shape)).requires_grad_(), torch.randint(shape[-1], shape[:-1])
    upstream = torch.randn(labels.shape)
    results = []
    for module in (ours, openrlhf.utils):
        logp = module.log_probs_from_logits(logits.clone(), labels, temperature)
        results.append((logp, torch.autograd.grad(logp, logits, upstream)))
    assert_close(*results, **CLOSE)


@given(
    seed=seeds,
    steps=st.integers(1, 70),
    masked=st.booleans(),
    gamma=st.sampled_from([1.0, 0.9]),
    lambd=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_gae_discounts_across_masked_steps(openrlhf, seed, steps, masked, gamma, lambd):
    torch.manual_seed(seed)
    inputs = (*torch.randn(2, 3, steps), torch.rand(3, steps) < 0.6 if masked else None, gamma, lambd)
    expected = openrlhf.maker.RemoteExperienceMaker.get_advantages_and_returns(None, *inputs)
    assert_close(ours.get_advantages_and_returns(*inputs), expected, **CLOSE)


def test_patch_and_unpatch(openrlhf, same_signature, kernel_calls):
    maker = openrlhf.maker.RemoteExperienceMaker

    def state():
        return (
            openrlhf.utils.log_probs_from_logits,
            openrlhf.actor.log_probs_from_logits,
            maker.get_advantages_and_returns,
        )

    before = state()
    inputs = (*torch.randn(2, 2, 5), torch.rand(2, 5) < 0.5, 0.9, 0.8)
    expected = maker.__new__(maker).get_advantages_and_returns(*inputs)
    ours.patch()
    try:
        ours.patch()
        assert all(map(same_signature, state(), before))
        openrlhf.actor.log_probs_from_logits(torch.randn(2, 5), torch.tensor([1, 2]))
        assert_close(maker.__new__(maker).get_advantages_and_returns(*inputs), expected)
        assert kernel_calls == ["logprobs_forward", "gae"]
    finally:
        ours.unpatch()
    assert state() == before


@pytest.mark.parametrize("changed", [False, True])
def test_in_an_untested_release_only_what_agrees_is_replaced(openrlhf, monkeypatch, recwarn, changed):
    maker = openrlhf.maker.RemoteExperienceMaker
    monkeypatch.setattr(metadata, "version", lambda _: "0.12.0")
    if changed:
        monkeypatch.setattr(maker, "get_advantages_and_returns", lambda self, experience: None)
    theirs = maker.get_advantages_and_returns
    try:
        ours.patch()
        assert openrlhf.utils.log_probs_from_logits is ours.log_probs_from_logits
        assert (maker.get_advantages_and_returns is theirs) == changed
    finally:
        ours.unpatch()
    assert any("left to openrlhf 0.12.0" in str(warning.message) for warning in recwarn) == changed
