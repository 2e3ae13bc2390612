import random

import pytest
import torch
from oracles import assert_close

from fastrl.ops.backends import cpu
from fastrl.ops.tree_attention import tree_attention


def random_forest(rng, tokens):
    """Positions and subtree ends. A token is its predecessor's child, or now and then forks off higher."""
    positions, fork_rate = [], rng.choice([0, 0.02, 0.3])
    for _ in range(tokens):
        deepest = positions[-1] + 1 if positions else 0
        positions.append(rng.choice([0, rng.randint(0, deepest)]) if rng.random() < fork_rate else deepest)
    ends = [
        next((j for j in range(i + 1, tokens) if positions[j] <= depth), tokens)
        for i, depth in enumerate(positions)
    ]
    return [torch.tensor(x, dtype=torch.int32) for x in (positions, ends)]


def random_inputs(tokens, heads, kv_heads, size):
    """q, k, v and the gradient of the output."""
    return [torch.randn(tokens, count, size) for count in (heads, kv_heads, kv_heads, heads)]


def attend(inputs, forest, window, backend="cpu"):
    """The output, and the gradients of q, k and v."""
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    out = tree_attention(*leaves, *forest, window, backend)
    return [out, *torch.autograd.grad(out, leaves, inputs[3])]


def check(inputs, forest, window, ulps=32):
    exact = attend([x.double() for x in inputs], forest, window, "reference")
    for name, got, wanted in zip(("out", "q", "k", "v"), attend(inputs, forest, window), exact, strict=True):
        assert_close(got, wanted, ulps=ulps, what=f"{name} of {list(got.shape)}, window {window}")


@pytest.mark.parametrize("tokens", [1, 2, 31, 32, 33, 65, 97, 200])
def test_random_forests_with_windows(any_build, tokens):
    rng = random.Random(tokens)
    for window in (0, 1, 5, 32, 70):
        heads = rng.choice([(1, 1), (3, 1), (4, 2), (2, 2)])
        inputs = random_inputs(tokens, *heads, rng.choice([1, 6, 16, 17, 40, 72]))
        check(inputs, random_forest(rng, tokens), window)


def test_a_window_past_32_bits_hides_nothing(any_build):
    inputs, forest = random_inputs(40, 2, 1, 8), random_forest(random.Random(0), 40)
    assert all(map(torch.equal, attend(inputs, forest, 2**32 + 3), attend(inputs, forest, 0)))


def test_scores_too_large_to_exponentiate(any_build):
    inputs = random_inputs(70, 2, 1, 16)
    inputs[0] *= 50
    check(inputs, random_forest(random.Random(1), 70), 0, ulps=1024)


def test_no_tokens(any_build):
    results = attend(random_inputs(0, 2, 1, 8), random_forest(random.Random(0), 0), 0)
    assert [x.shape for x in results] == [(0, heads, 8) for heads in (2, 2, 1, 1)]


def test_the_number_of_threads_changes_no_bit(cpu_level, monkeypatch):
    inputs, forest, results = random_inputs(300, 6, 2, 20), random_forest(random.Random(1), 300), []
    for threads in (1, 2, 7):
        monkeypatch.setattr(cpu, "threads", lambda count=threads: count)
        results.append(torch.cat(attend(inputs, forest, 50), 1))
    assert all(torch.equal(result, results[0]) for result in results)


def check_in_bfloat16():
    rng = random.Random(0)
    for tokens, heads, size in ((2, (1, 1), 6), (33, (3, 1), 17), (97, (4, 2), 40), (131, (2, 2), 64)):
        inputs = [x.bfloat16() for x in random_inputs(tokens, *heads, size)]
        forest, window = random_forest(rng, tokens), rng.choice([0, 70])
        exact = attend([x.double() for x in inputs], forest, window, "reference")
        for got, wanted in zip(attend(inputs, forest, window), exact, strict=True):
            assert got.dtype == torch.bfloat16
            assert (got - wanted).norm() < 2**-7 * (wanted.norm() + 1)


def test_bfloat16_is_within_its_rounding(any_build):
    check_in_bfloat16()
