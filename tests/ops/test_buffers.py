"""Large gradients lie in recycled memory, which must never be handed out while anything still sees it."""

import pytest
import torch

from fastrl import ops
from fastrl.ops import buffers


@pytest.fixture(autouse=True)
def _small_blocks_count(monkeypatch):
    monkeypatch.setattr(buffers, "SMALLEST", 1 << 12)
    buffers.drop_spare()
    yield
    buffers.drop_spare()


def gradient(logits):
    logits = logits.detach().requires_grad_()
    ops.logprobs(logits, torch.zeros(len(logits), dtype=torch.long)).sum().backward()
    return logits.grad


def test_a_dead_gradient_is_reused_and_fully_rewritten():
    first = gradient(torch.randn(8, 5000))
    address = first.data_ptr()
    del first
    assert len(buffers._spare) == 1
    logits = torch.randn(8, 5000)
    second = gradient(logits)
    assert second.data_ptr() == address
    torch.testing.assert_close(second, torch.eye(1, 5000) - logits.softmax(1))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[3:, 1], lambda x: x.numpy(), lambda x: x.detach()])
def test_memory_that_is_still_seen_is_not_reused(keep):
    kept = keep(gradient(torch.randn(8, 5000)))
    before = torch.as_tensor(kept).clone()
    gradient(torch.randn(8, 5000))
    assert torch.equal(torch.as_tensor(kept), before)


def test_at_most_two_blocks_are_kept():
    gradients = [gradient(torch.randn(8, 5000)) for _ in range(5)]
    gradients.clear()
    assert len(buffers._spare) == 2
