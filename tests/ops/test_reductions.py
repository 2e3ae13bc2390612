"""What the two losses share: reductions, normalizers and empty masks."""

import pytest
import torch
from oracles import assert_close, assert_rounds_to, call

from fastrl import ops

REDUCTIONS = ["token_mean", "sequence_mean", "sequence_sum", "constant"]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
each_loss = pytest.mark.parametrize("op", [ops.ppo_loss, ops.value_loss], ids=["policy", "value"])


def reduce(target, token_losses, mask, **options):
    """At ratio 1 a token's loss is minus its advantage."""
    advantages = -torch.tensor(token_losses)
    logp = torch.zeros(advantages.shape)
    return call(target, ops.ppo_loss, logp, logp, advantages, torch.tensor(mask), **options).loss


@pytest.mark.parametrize(
    ("reduction", "expected"), list(zip(REDUCTIONS, [1.6667, 1.5, 5, 1.25], strict=True))
)
def test_worked_example_with_padding_and_an_empty_row(target, reduction, expected):
    losses, mask = [[1, 1, 9, 9, 9], [2, 2, 2, 2, 9], [9] * 5], [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0], [0] * 5]
    assert_rounds_to(reduce(target, losses, mask, reduction=reduction, max_length=4), expected)


def test_accumulation_is_not_a_mean_of_means(target):
    parts = [reduce(target, [[4]], [[1]], normalizer=4), reduce(target, [[1] * 3], [[1] * 3], normalizer=4)]
    assert sum(parts) == 1.75


@each_loss
@each_reduction
@pytest.mark.parametrize("as_given", [int, torch.tensor], ids=["number", "tensor"])
def test_micro_batches_sum_to_the_whole_batch(target, op, reduction, as_given):
    trained, old, goal = torch.randn(3, 6, 11).mul(0.3).unbind()
    trained = trained.clone().requires_grad_()
    mask = torch.arange(11) < torch.tensor([11, 1, 0, 4, 7, 2])[:, None]
    normalizer = as_given({"token_mean": 25, "constant": 5 * 16}.get(reduction, 5))

    whole = call(target, op, trained, old, goal, mask, reduction=reduction, max_length=16).loss
    pieces = zip(*(x.split([2, 1, 3]) for x in (trained, old, goal, mask)), strict=True)
    total = sum(call(target, op, *piece, reduction=reduction, normalizer=normalizer).loss for piece in pieces)
    assert_close(total, whole, ulps=8)
    assert_close(*(torch.autograd.grad(loss, trained)[0] for loss in (total, whole)), ulps=2, floor=0)


@each_loss
@each_reduction
def test_nothing_under_the_mask_gives_zeros(target, op, reduction):
    def run(mask, **options):
        trained = torch.full((2, 2), 0.1, requires_grad=True)
        rest = (torch.zeros(2, 2), torch.ones(2, 2), torch.tensor(mask))
        result = call(target, op, trained, *rest, reduction=reduction, max_length=2, **options)
        return torch.stack(result), torch.autograd.grad(result.loss, trained)[0]

    result, grad = run([[1, 1], [0, 0]])
    assert result.isfinite().all()
    assert grad.sign().tolist() == [[-1, -1], [0, 0]]
    for normalizer in (None, 0, torch.tensor(0)):
        assert not any(x.any() for x in run([[0, 0], [0, 0]], normalizer=normalizer))
