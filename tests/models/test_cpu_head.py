import pytest
import torch

from fastrl.models import cpu_head


@pytest.mark.parametrize("vocab", [50, 2500])
def test_it_adds_the_gradient_of_a_plain_softmax(cpu_level, monkeypatch, vocab):
    monkeypatch.setattr(cpu_head, "SLICE", 1)
    hidden, weight = torch.randn(vocab, 9, requires_grad=True), torch.randn(vocab, 9, requires_grad=True)
    tokens, upstream = torch.randperm(vocab), torch.randn(vocab)  # every offset from every slice
    weight.grad = torch.ones_like(weight)
    logp = cpu_head.logprobs_into_grad(hidden, weight, tokens, 0.7)
    logp.backward(upstream)

    h, w = (x.detach().double().requires_grad_() for x in (hidden, weight))
    expected = (h @ w.T / 0.7).log_softmax(1)[torch.arange(vocab), tokens]
    expected.backward(upstream.double())
    for got, wanted in ((logp, expected), (hidden.grad, h.grad), (weight.grad, w.grad + 1)):
        torch.testing.assert_close(got.double(), wanted, atol=2e-4, rtol=1e-4)
