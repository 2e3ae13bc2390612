import random

import pytest
import torch
from oracles import each_dtype

from fastrl.reference.layers import tree_attention

# Of the largest expected value.
TOLERANCE = {torch.float32: 4e-6, torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3}


def pack(*trees):
    """A tree is (token count, *subtrees). Gives positions and subtree_end."""
    positions, ends = [], []

    def visit(depth, count, *subtrees):
        first = len(positions)
        positions.extend(range(depth, depth + count))
        ends.extend([0] * count)
        for subtree in subtrees:
            visit(depth + count, *subtree)
        ends[first : first + count] = [len(positions)] * count

    for tree in trees:
        visit(0, *tree)
    return torch.tensor(positions, dtype=torch.int32), torch.tensor(ends, dtype=torch.int32)


def random_tree(rng, depth):
    return (
        rng.randint(1, 40),
        *(random_tree(rng, depth - 1) for _ in range(rng.randint(0, 2) * (depth > 0))),
    )


def make_inputs(length, heads=2, kv_heads=1, head_size=16, dtype=torch.float16):
    """q, k, v and grad_out."""
    return [torch.randn(length, count, head_size).to(dtype) for count in (heads, kv_heads, kv_heads, heads)]


def spaced(like, gap, device):
    """NaN in the shape of `like`, with `gap` more NaN between tokens."""
    length, heads, head_size = like.shape
    memory = like.new_full((length, heads * head_size + gap), torch.nan, device=device)
    return memory[:, : heads * head_size].unflatten(1, (heads, head_size))


def run(kernels, device, inputs, tree, window=0, gaps=(0,) * 8):
    """out, grad_q, grad_k and grad_v."""
    shapes = [*inputs, inputs[0], *inputs[:3]]
    q, k, v, grad_out, out, *grads = (spaced(x, gap, device) for x, gap in zip(shapes, gaps, strict=True))
    for place, contents in zip((q, k, v, grad_out), inputs, strict=True):
        place.copy_(contents)
    shared = (q, k, v, *(x.to(device) for x in tree), out, torch.empty(q.shape[1], len(q), device=device))
    kernels.tree_attention_forward(*shared, window)
    kernels.tree_attention_backward(*shared, grad_out, *grads, window)
    return [x.cpu() for x in (out, *grads)]


def expected(inputs, tree, window=0):
    leaves = [x.double().requires_grad_() for x in inputs[:3]]
    out = tree_attention(*leaves, *tree, window)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3].double())]


def assert_match(results, wanted):
    for name, got, want in zip(("out", "grad_q", "grad_k", "grad_v"), results, wanted, strict=True):
        error = (got.cpu().double() - want).abs().max()
        assert error <= TOLERANCE[got.dtype] * max(want.abs().max(), 1), name


def check(kernels, device, tree, window=0, **shape):
    inputs = make_inputs(len(tree[0]), **shape)
    assert_match(run(kernels, device, inputs, tree, window), expected(inputs, tree, window))


@each_dtype
def test_a_group_between_two_sequences(kernels, device, dtype):
    check(kernels, device, pack((5,), (20, (13,), (1,), (22,)), (9,)), dtype=dtype)


@pytest.mark.parametrize(("seed", "window"), [(0, 0), (1, 0), (2, 7), (3, 50)])
def test_random_trees(kernels, device, seed, window):
    rng, trees = random.Random(seed), []
    while len(pack(*trees)[0]) < 260:
        trees.append(random_tree(rng, 3))
    check(kernels, device, pack(*trees), window, heads=1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(3, 3, 2), (6, 2, 34), (2, 1, 64), (1, 1, 80), (1, 1, 128), (1, 1, 256)],
)
def test_head_counts_and_sizes(kernels, device, heads, kv_heads, head_size):
    tree = pack((9, (12,), (14,)) if heads > 1 else (30, (70,), (35,)))
    check(kernels, device, tree, heads=heads, kv_heads=kv_heads, head_size=head_size)


def test_one_token_and_none(kernels, device):
    check(kernels, device, pack((1,)), window=1)
    assert [x.shape[0] for x in run(kernels, device, make_inputs(0), pack())] == [0] * 4


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_each_tensor_has_its_own_token_stride(kernels, device, kv_heads):
    tree, inputs = pack((9, (4,), (6,))), make_inputs(19, kv_heads=kv_heads)
    assert_match(run(kernels, device, inputs, tree, gaps=range(1, 9)), expected(inputs, tree))


@pytest.mark.parametrize(
    ("trees", "window", "poisoned"),
    [
        ([(128,), (128,)], 0, slice(0, 128)),
        ([(64, (64,), (128,))], 0, slice(64, 128)),
        ([(256,)], 30, slice(0, 64)),
    ],
    ids=["another tree", "a sibling", "beyond the window"],
)
def test_key_blocks_that_no_query_sees_are_not_read(kernels, device, trees, window, poisoned):
    tree, inputs = pack(*trees), make_inputs(256, heads=1)
    wanted = expected(inputs, tree, window)
    inputs[2][poisoned] = torch.nan  # a masked weight of 0 would not cancel it
    assert_match(
        *([x[128:] for x in results] for results in (run(kernels, device, inputs, tree, window), wanted))
    )


@pytest.mark.parametrize("window", [0, 100])
def test_runs_longer_than_one_scan(kernels, device, monkeypatch, window):
    from fastrl_triton import tree_blocks

    size = 9000
    if device == "cpu":
        size = 140
        monkeypatch.setattr(tree_blocks, "SCAN", type(tree_blocks.SCAN)(2))
    check(kernels, device, pack((size // 2, (size + 50,), (30,))), window, heads=1)


def test_each_block_starts_its_search_at_its_own_tree(kernels, device):
    from fastrl_triton.tree_blocks import summarise

    tree = pack((40,), (10, (30,), (30,)), (2,), (48,))
    first_blocks = summarise(*(x.to(device) for x in tree), 16, None)[3]
    assert first_blocks.tolist() == [0, 0, 0, 2, 2, 2, 2, 7, 7, 7]


def test_offsets_past_32_bits(kernels, device):
    tree, inputs = pack((2, (1,), (2,))), make_inputs(5, heads=1)
    # Memory that is never touched is never committed.
    memory = torch.empty_strided((5, 8, 16), (2**29 + 64, 16, 1), dtype=torch.float16, device=device)
    memory[:, :4] = torch.cat(inputs, 1)
    q, k, v, grad_out, out, *grads = memory.split(1, 1)
    shared = (q, k, v, *(x.to(device) for x in tree), out, torch.empty(1, 5, device=device))
    kernels.tree_attention_forward(*shared, 0)
    kernels.tree_attention_backward(*shared, grad_out, *grads, 0)
    assert_match([out, *grads], expected(inputs, tree))
