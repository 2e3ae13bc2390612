"""The engine's kernels for delta nets and experts. tests/engine holds their reference to transformers."""

import pytest
import torch

from fastrl.reference import decoding

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def assert_same(got, wanted, dtype):
    torch.testing.assert_close(
        got.cpu(), wanted, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )


def both(kernels, device, name, *args):
    """Runs the kernel on copies, and the reference in place."""
    copies = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in args]
    getattr(kernels, name)(*copies)
    getattr(decoding, name)(*args)
    return copies


@pytest.mark.parametrize(
    ("dtype", "key_heads", "heads", "key_size", "value_size", "taps"),
    [(torch.float32, 1, 2, 5, 35, 4), (torch.float32, 1, 1, 4, 3, 2), (torch.bfloat16, 1, 1, 128, 64, 4)],
)
def test_delta_step(kernels, device, dtype, key_heads, heads, key_size, value_size, taps):
    # A decoding row, a prompt with an early snapshot, one that resumes and ends on its snapshot, and padding.
    runs = torch.tensor([[0, 1, 4, 0, 0], [1, 9, 0, 2, 1], [10, 2, 2, 2, 5], [0, 0, 0, 0, 0]]).int()
    positions = torch.tensor([30, *range(9), 14, 15, -1]).int()
    channels = 2 * key_heads * key_size + heads * value_size
    qkv = torch.randn(13, channels + heads * (value_size + 2)).to(dtype)
    weights = (
        torch.randn(channels, taps),
        torch.randn(heads),
        3 * torch.randn(heads),
        torch.randn(value_size),
    )
    states, history = torch.randn(6, heads, key_size, value_size), torch.randn(6, taps - 1, channels)
    states[0] = history[0] = states[3] = history[3] = qkv[12] = torch.nan
    convolved, out = torch.zeros(13, channels, dtype=dtype), torch.zeros(13, heads * value_size, dtype=dtype)
    inputs = (qkv, *weights, positions, runs)
    *_, got_states, got_history, _, got, _ = both(
        kernels, device, "delta_step", *inputs, states, history, convolved, out, 1e-6
    )
    assert out[:12].isfinite().all()
    assert_same(got[:12], out[:12], dtype)
    assert_same(got_states, states, dtype)
    assert_same(got_history, history, torch.float32)


def routed(kernels, device, logits, top_k, renormalized=True):
    (rows, experts), positions = logits.shape, torch.arange(len(logits)).int() % 7 - 1
    outputs = (torch.zeros(rows, top_k).int(), torch.zeros(rows, top_k))
    outputs += (torch.zeros(experts, rows).int(), torch.zeros(experts).int())
    return both(kernels, device, "route_rows", logits, positions, *outputs, renormalized)[2:6], outputs


@pytest.mark.parametrize(("rows", "experts", "top_k", "renormalized"), [(9, 5, 3, False), (400, 6, 3, True)])
def test_routing(kernels, device, rows, experts, top_k, renormalized):
    logits = torch.randn(rows, experts).round(decimals=1).bfloat16()  # with ties
    for got, wanted in zip(*routed(kernels, device, logits, top_k, renormalized), strict=True):
        assert_same(got, wanted, torch.float32)


def test_broken_logits_choose_distinct_experts_and_spoil_the_weights(kernels, device):
    logits = torch.tensor([[0.0] * 3, [torch.nan] * 3, [1, 2, torch.nan], [-torch.inf] * 3])
    (chosen, weights, _, counts), _ = routed(kernels, device, logits, 2)
    assert all(len(set(row) & {0, 1, 2}) == 2 for row in chosen[1:].tolist())
    assert counts.sum() == 6
    assert weights[1:].isnan().all()


@dtypes
@pytest.mark.parametrize(("rows", "adapted"), [(5, True), (90, False)])
def test_products_and_their_mixture(kernels, device, dtype, rows, adapted):
    experts, top_k, inputs, outputs, rank = 3, 2, 70, 67, 3
    _, (_, weights, *groups) = routed(
        kernels, device, torch.randn(rows, experts) + torch.tensor([9, 0, 0]), top_k
    )

    def normal(*shape):
        return torch.randn(shape).to(dtype)

    # A row for each token with plain matrices, or one for each pair with transposed ones.
    x = normal(rows * (top_k if adapted else 1), inputs) / 8
    weight = normal(experts, inputs, outputs).mT if adapted else normal(experts, outputs, inputs)
    extras = (normal(experts, outputs), normal(rows * top_k, rank), normal(experts, outputs, rank))
    results, out = torch.zeros(rows * top_k, outputs, dtype=dtype), normal(rows, outputs)
    extras = extras if adapted else (None, None, None)
    assert_same(
        both(kernels, device, "expert_product", x, weight, *extras, *groups, results)[-1], results, dtype
    )
    mixing = (results.view(rows, top_k, -1), weights, normal(rows, 1) if adapted else None, out)
    assert_same(both(kernels, device, "mix_experts", *mixing)[-1], out, dtype)
