"""Draws are held to the distribution that a plain Python reading of the rules gives."""

import itertools
import math

import pytest
import torch
from oracles import call, filtered_distribution

from fastrl import ops
from fastrl.reference.sample import uniform


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def noise(vocab, spread=2.0):
    return spread * torch.randn(vocab, generator=torch.Generator().manual_seed(vocab))


FOUR = logs(0.05, 0.15, 0.35, 0.45)
TIED = logs(0.1, 0.3, 0.05, 0.1, 0.3, 0.1, 0.05)
CASES = {
    "plain": (noise(23), {}),
    "cold": (noise(23), {"temperature": 0.4}),
    "hot": (noise(23), {"temperature": 3.0}),
    "uniform": (torch.zeros(19), {"top_k": 3, "top_p": 0.1, "min_p": 1.0}),
    "banned": (logs(0, 0, 0.5, 0, 0.2, 0.3, 0), {}),
    "top-k past the banned": (logs(0, 0, 0.5, 0, 0.2, 0.3, 0), {"top_k": 5}),
    "tie at top-k": (TIED, {"top_k": 3}),
    "tie at top-p": (TIED, {"top_p": 0.65}),
    "tie at min-p": (TIED, {"min_p": 0.3}),
    "tie at a tiny top-p": (TIED, {"top_p": 1e-9}),
    "signed zeros tie": (torch.tensor([-0.0, -1.0, 0.0, 0.5]), {"top_k": 2}),
    "neighbouring floats do not tie": (1 + torch.arange(6) * 2.0**-23, {"top_k": 3}),
    "negative logits": (noise(70) - 50, {"top_k": 9}),
    "top-k and top-p": (noise(300), {"top_k": 20, "top_p": 0.8}),
    "top-k and min-p": (noise(300), {"top_k": 20, "min_p": 0.2}),
    "top-p and min-p": (noise(300), {"top_p": 0.9, "min_p": 0.05}),
    "all filters": (noise(300), {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.1}),
    "bfloat16 ties": (noise(300, 0.5).add(40).bfloat16(), {"top_k": 30, "top_p": 0.7}),
}


def assert_drawn_from(tokens, probabilities):
    stats = pytest.importorskip("scipy.stats")
    assert probabilities[tokens].all(), "drew a token that the filters remove"
    # Neighbours share a bin until it expects 10 draws or so; the test needs at least 5.
    observed, expected, bins = (
        torch.bincount(tokens, minlength=len(probabilities)),
        len(tokens) * probabilities,
        [],
    )
    for seen, due in zip(observed.tolist(), expected.tolist(), strict=True):
        if not bins or bins[-1][1] >= 10:
            bins.append([0, 0.0])
        bins[-1] = [bins[-1][0] + seen, bins[-1][1] + due]
    if bins[-1][1] < 5:
        bins[-2:] = [[a + b for a, b in zip(*bins[-2:], strict=True)]]
    if len(bins) > 1:
        assert stats.chisquare(*zip(*bins, strict=True)).pvalue > 1e-4


def draw(target, logits, draws, seed=0, **settings):
    return call(target, ops.sample, logits.expand(draws, -1), seed=seed, **settings)[0]


def assert_quantiles(tokens, probabilities, seed=0):
    """Among many tokens rounding may pick a neighbour of the reference's, but none further off."""
    assert probabilities[tokens].all(), "drew a token that the filters remove"
    upper = probabilities.cumsum(0)[tokens]
    numbers = uniform(torch.full(tokens.shape, seed), torch.arange(len(tokens)))
    assert ((upper - probabilities[tokens] - 3e-5 <= numbers) & (numbers <= upper + 3e-5)).all()


def check_draws(target, logits, draws, **settings):
    """An emulated kernel is too slow for statistics, so each of a few draws is checked exactly."""
    check, draws = (assert_quantiles, 6) if target.emulated else (assert_drawn_from, draws)
    check(draw(target, logits, draws, **settings), filtered_distribution(logits, **settings))


def test_the_chi_square_check_notices_a_slightly_wrong_temperature():
    tokens, _ = ops.sample(FOUR.expand(20_000, 4), temperature=1.1, seed=0, backend="reference")
    with pytest.raises(AssertionError):
        assert_drawn_from(tokens, filtered_distribution(FOUR))


@pytest.mark.parametrize("case", CASES)
def test_draws_follow_the_filtered_distribution(target, case):
    logits, settings = CASES[case]
    check_draws(target, logits, min(20_000, 1_500_000 // len(logits)), **settings)


def test_each_row_follows_its_own_settings_and_seed(target):
    rows = [(1.0, 0, 1.0, 0.0), (0.5, 4, 1.0, 0.0), (2.0, 0, 0.7, 0.3)]
    logits, repeats = noise(23), 20 if target.emulated else 8000
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = {name: list(column) * repeats for name, *column in zip(names, *rows, strict=True)}
    tokens = draw(target, logits, 3 * repeats, seed=torch.arange(3 * repeats), **settings)
    for index, row in enumerate(rows):
        assert_drawn_from(tokens[index::3], filtered_distribution(logits, *row))


def test_a_large_vocabulary_follows_the_filtered_distribution(target):
    logits, settings = noise(5003 if target.emulated else 32_003), {"top_k": 3000, "top_p": 0.9}
    check_draws(target, logits, 150 if target.name == "reference" else 2000, **settings)


@pytest.mark.parametrize(
    ("vocab", "dtype", "spread", "settings"),
    [
        (262_144, torch.float32, 2.0, {}),
        (262_144, torch.bfloat16, 3.0, {"top_p": 0.9}),
        (151_936, torch.float32, 0.01, {"top_k": 100_000, "top_p": 0.99}),
        (50_257, torch.float16, 2.0, {"temperature": 0.7, "top_k": 50, "min_p": 0.01}),
    ],
    ids=str,
)
def test_a_draw_is_the_quantile_of_its_random_number(target, vocab, dtype, spread, settings):
    logits, draws = noise(vocab, spread).to(dtype), 1 if target.emulated else 8
    tokens = draw(target, logits, draws, seed=5, **settings)
    assert_quantiles(tokens, filtered_distribution(logits, **settings), seed=5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"top_k": 2, "top_p": 0.5}, {3}), ({"top_p": 0.5}, {2, 3}), ({"top_p": 1e-9}, {3}), ({}, {0, 1, 2, 3})],
    ids=str,
)
def test_top_p_acts_on_what_top_k_leaves_renormalised(target, settings, expected):
    assert set(filtered_distribution(FOUR, **settings).nonzero()[:, 0].tolist()) == expected
    check_draws(target, FOUR, 2000, **settings)


def test_random_numbers_are_splitmix64():
    def mix(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    for seed, counter in itertools.product([0, 1, -1, 2**63 - 1], [0, 1, 2**40]):
        bits = mix((mix((seed + golden) % 2**64) + (counter + 1) * golden) % 2**64)
        assert uniform(torch.tensor(seed), torch.tensor(counter)) == math.ldexp(bits >> 11, -53)


@pytest.mark.parametrize("step", [(1, 0), (0, 1), (1, -1)], ids=str)
def test_neighbouring_seeds_and_counters_are_independent(step):
    seeds, counters = torch.cartesian_prod(torch.arange(0, 400, 2), torch.arange(2, 402, 2)).T
    first, second = ((16 * uniform(seeds + n * step[0], counters + n * step[1])).long() for n in (0, 1))
    assert_drawn_from(16 * first + second, torch.full((256,), 1 / 256, dtype=torch.float64))
