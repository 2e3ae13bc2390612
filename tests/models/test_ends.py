import pytest
import torch
from oracles import each_dtype

from fastrl.models import cpu_head, ends
from fastrl.ops import backends


@pytest.mark.parametrize("vocab", [50, 2500])
def test_it_adds_the_gradient_of_a_plain_softmax(cpu_level, monkeypatch, vocab):
    monkeypatch.setattr(cpu_head, "SLICE", 1)
    hidden, weight = torch.randn(vocab, 9, requires_grad=True), torch.randn(vocab, 9, requires_grad=True)
    tokens, upstream = torch.randperm(vocab), torch.randn(vocab)  # every offset from every slice
    weight.grad = torch.ones_like(weight)
    logp = ends.head_logprobs(hidden, weight, weight.detach(), tokens, 0.7, None, False, True)[0]
    logp.backward(upstream)

    h, w = (x.detach().double().requires_grad_() for x in (hidden, weight))
    expected = (h @ w.T / 0.7).log_softmax(1)[torch.arange(vocab), tokens]
    expected.backward(upstream.double())
    for got, wanted in ((logp, expected), (hidden.grad, h.grad), (weight.grad, w.grad + 1)):
        torch.testing.assert_close(got.double(), wanted, atol=2e-4, rtol=1e-4)


@each_dtype
@pytest.mark.parametrize("into_grad", [False, True])
def test_the_parameter_gets_the_gradient_of_its_narrow_copy(target, dtype, into_grad, monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *_, **__: target.name)
    exact = [torch.randn(rows, 16).to(dtype).double().requires_grad_() for rows in (7, 150)]
    hidden, weight = (x.detach().float().to(target.device).requires_grad_() for x in exact)
    tokens, weight.grad = torch.randint(150, (7,)), torch.ones_like(weight)
    inputs = (hidden, weight, weight.detach().to(dtype), tokens.to(target.device))
    logp, entropy = ends.head_logprobs(*inputs, 2.0, 5.0, True, into_grad)
    (logp + 2 * entropy).sum().backward()

    table = (5 * (exact[0] @ exact[1].T / 5).tanh() / 2).log_softmax(1)
    (table[range(7), tokens] - 2 * (table.exp() * table).sum(1)).sum().backward()
    for got, wanted in ((hidden.grad, exact[0].grad), (weight.grad - 1, exact[1].grad)):
        assert (got.cpu() - wanted).abs().max() < (
            1e-5 if dtype == torch.float32 else 1e-2
        ) * wanted.abs().max()
