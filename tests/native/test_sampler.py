"""The sampler's search for a filter's floor, on logits and settings at the ends of float32's range."""

import faulthandler
import math
import random

import pytest
import torch

from fastrl import ops
from fastrl.reference.sample import survivors, uniform

LARGEST = torch.finfo(torch.float32).max
SPECIAL = [0.0, -0.0, 1e-45, -1e-45, 1e-38, 1.0, -1.0, 1e30, -1e9, LARGEST, -LARGEST, -math.inf]
SETTINGS = {
    "temperature": [1e-30, 1e-6, 0.3, 1.0, 1.0, 50.0, 9e29],
    "top_k": [0, 0, 1, 2, 7, 60, 100_000],
    "top_p": [1.0, 1.0, 0.0, 1e-9, 0.437, 0.913],
    "min_p": [0.0, 0.0, 0.0, 0.0117, 1.0],
}


@pytest.fixture(autouse=True)
def _deadline():
    """Nothing else can stop a native loop that never ends."""
    faulthandler.dump_traceback_later(600, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def hostile_row(rng, vocab):
    row = torch.randn(vocab) * rng.choice([0, 1e-40, 1e-6, 1, 1, 20, 1e30]) + rng.choice([0, 0, 100, -1e30])
    row = rng.choice([row, row, row.bfloat16().float(), row.round(), row - row.max()])
    for _ in range(rng.randint(0, 3)):
        row[torch.rand(vocab) < rng.choice([1 / vocab, 0.1, 0.99])] = rng.choice(SPECIAL)
    row[0] = max(row[0].item(), -LARGEST)  # so that there is a distribution
    return row


def is_a_fair_draw(logits, settings, tokens, seed):
    """Whether each token's stretch of the float64 distribution holds the random number, to within rounding.

    Rounding may also move the edge of a filter, so a slightly wider and a slightly narrower one are allowed.
    """
    temperature, top_k, top_p, min_p = (x.double()[:, None] for x in settings.values())
    z = logits.double() - logits.double().amax(1, keepdim=True)
    p, fair = (z / temperature).softmax(1), False
    for slack in (1 - 1e-5, 1, 1 + 1e-5):
        widened = torch.where(top_p < 1, top_p * slack, 1)
        # By logits, since even float64 makes ties of probabilities that are not quite equal.
        likely = z / temperature >= min_p.log() * slack
        kept = torch.where(likely & survivors(logits.double(), p, top_k, widened, 0), p, 0)
        kept /= kept.sum(1, keepdim=True)
        mass, end = (x.gather(1, tokens[:, None])[:, 0] for x in (kept, kept.cumsum(1)))
        target = uniform(torch.tensor(seed), torch.arange(len(logits)))
        fair |= (mass > 0) & (end - mass - 1e-5 <= target) & (target <= end + 1e-5)
    return fair


@pytest.mark.parametrize("vocab", [2, 17, 70, 300, 2100])
def test_hostile_logits_and_settings(any_build, vocab):
    rng, rows = random.Random(vocab), 300
    logits = torch.stack([hostile_row(rng, vocab) for _ in range(rows)])
    settings = {name: torch.tensor(rng.choices(values, k=rows)) for name, values in SETTINGS.items()}
    tokens, logp = ops.sample(logits, **settings, seed=5, backend="cpu")
    unfair = (~is_a_fair_draw(logits, settings, tokens, seed=5)).nonzero()[:, 0].tolist()
    assert not unfair, [
        (
            logits[row].max().item(),
            logits[row, tokens[row]].item(),
            [x[row].item() for x in settings.values()],
        )
        for row in unfair
    ]
    z = logits.double() - logits.double().amax(1, keepdim=True)
    expected = (z / settings["temperature"][:, None]).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logp.double(), expected, atol=1e-5, rtol=1e-5)


def assert_draws_as_the_reference(logits, **settings):
    drawn, expected = (ops.sample(logits, **settings, seed=0, backend=b)[0] for b in ("cpu", "reference"))
    assert torch.equal(drawn, expected)


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_k": 3}, {"top_p": 0.4}], ids=str)
def test_infinities_that_nan_to_num_has_replaced(any_build, settings):
    logits = torch.randn(20, 100)
    logits[:, 7] = logits[::2, 70] = math.inf
    assert_draws_as_the_reference(logits.nan_to_num(), **settings)


@pytest.mark.parametrize("banned", [-math.inf, -LARGEST, -1e9, -300])
@pytest.mark.parametrize("temperature", [1.0, 0.01])
def test_fewer_tokens_allowed_than_top_k(any_build, banned, temperature):
    logits = torch.full((20, 500), float(banned))
    logits[:, 100:105] = torch.randn(20, 5)
    assert_draws_as_the_reference(logits, top_k=50, temperature=temperature)


@pytest.mark.parametrize("top", [0.0, 1.0])
@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_k": 4}, {"top_p": 0.83}], ids=str)
def test_ties_at_zero_with_denormals_flushed(cpu_level, top, settings):
    logits = (
        -torch.rand(8, 700) * 100 - 0.1
    )  # few enough for this thread alone, which is the one that flushes
    logits[:, 10:20], logits[:, 300] = 0, top
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        assert_draws_as_the_reference(logits, **settings)
    finally:
        torch.set_flush_denormal(False)
