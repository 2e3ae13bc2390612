import math

import pytest
import torch
from oracles import LAYOUTS, assert_close, assert_rounds_to, call, each_dtype, spread_past_int32

from fastrl import ops

FILTERS = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.83},
    {"min_p": 0.07},
    {"temperature": 1.6, "top_k": 40, "top_p": 0.91, "min_p": 0.02},
]
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def mixed_settings(rows):
    """One value per row, going round FILTERS."""
    per_row = [DEFAULTS | FILTERS[row % len(FILTERS)] for row in range(rows)]
    return {name: torch.tensor([settings[name] for settings in per_row]) for name in DEFAULTS}


def check(target, logits, seed=7, **settings):
    """Rounding may move a draw that falls on a boundary, which is rare at these sizes."""
    tokens, logp = call(target, ops.sample, logits, seed=seed, **settings)
    exact = logits.cpu().double()
    expected, _ = ops.sample(exact, seed=seed, **settings, backend="reference")
    assert (tokens.dtype, logp.dtype, tokens.shape) == (torch.int64, torch.float32, expected.shape)
    assert (tokens != expected).sum() <= len(tokens) // 100, f"drew {tokens}, not {expected}"

    temperature = torch.as_tensor(settings.get("temperature", 1.0)).double().reshape(-1, 1)
    log_p = (exact / torch.where(temperature == 0, 1, temperature)).log_softmax(1)
    assert_close(logp, log_p.gather(1, tokens[:, None])[:, 0])
    return tokens


@each_dtype
@pytest.mark.parametrize("vocab", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 63, 65, 255, 257, 1023, 2049])
def test_same_tokens_as_the_reference_at_odd_sizes(target, vocab, dtype):
    rows = len(FILTERS) * (1 if target.emulated else 15)
    check(target, (3 * torch.randn(rows, vocab)).to(dtype), **mixed_settings(rows))


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_one_setting_for_every_row(target, settings):
    check(target, 2 * torch.randn(3 if target.emulated else 200, 301), **settings)


def test_many_short_rows(target):
    check(target, torch.randn(19 if target.emulated else 70_001, 3))


def test_empty_batch(target):
    assert check(target, torch.zeros(0, 9), top_k=3, top_p=0.5).shape == (0,)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_logits_settings_and_seeds(target, layout, dtype):
    view = LAYOUTS[layout]
    settings = {name: view(x) for name, x in mixed_settings(7).items()}
    check(target, view(torch.randn(7, 70).to(dtype)), view(torch.arange(7)), **settings)


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "vocabulary"])
def test_offsets_past_32_bits(target, axis):
    logits = torch.randn(3, 67).bfloat16()
    logits[:, -1] = 4
    check(target, spread_past_int32(logits, target.device, axis), top_p=0.9)


@pytest.mark.parametrize(("spread", "shift"), [(1, 3e4), (1, -3e4), (1e3, 0), (1e30, 0), (1e-30, 0)])
def test_large_and_tiny_logits(target, spread, shift):
    check(target, torch.randn(7, 259) * spread + shift, **mixed_settings(7))


@each_dtype
@pytest.mark.parametrize("finite", [False, True], ids=["-inf", "lowest"])
def test_banned_tokens_over_whole_tiles_are_never_drawn(target, finite, dtype):
    logits = torch.full((7, 9000), torch.finfo(dtype).min if finite else -math.inf, dtype=dtype)
    logits[:, 8500:8520] = torch.randn(7, 20)
    tokens = check(target, logits, **mixed_settings(7))
    assert ((tokens >= 8500) & (tokens < 8520)).all()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-6}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_settings_that_leave_only_the_best_token(target, settings):
    logits = torch.randn(3 if target.emulated else 50, 301)
    assert torch.equal(check(target, logits, **settings), logits.argmax(1))


@pytest.mark.parametrize("top_k", [-1, 37, 38, 2**31, 2**62])
def test_a_top_k_that_covers_the_vocabulary_filters_nothing(target, top_k):
    logits = torch.randn(3 if target.emulated else 200, 37) / 10
    assert torch.equal(check(target, logits, top_k=top_k), check(target, logits))


def test_greedy_takes_the_first_of_equal_maxima(target):
    logits = torch.zeros(3, 5000)
    logits[0, [17, 18, 33, 4099]] = logits[1, [4999, 300, 1027]] = 1
    assert check(target, logits, temperature=0).tolist() == [17, 300, 0]


def test_sampler_and_scorer_agree_on_the_temperature(target):
    logits = torch.tensor([[0.0, 1.0, 2.0]])
    tokens, logp = call(target, ops.sample, logits, temperature=0.5, top_k=1)
    scored = call(target, ops.logprobs, logits, tokens, temperature=0.5)
    assert tokens.item() == 2
    assert_rounds_to(torch.cat([logp, scored]), [-0.1429, -0.1429])


@pytest.mark.parametrize(
    "seed", [0, -1, 2**63, 2**64 - 1, torch.tensor([-(2**63), 2**63 - 1, 2**32])], ids=str
)
def test_seeds_use_all_64_bits(target, seed):
    check(target, torch.zeros(3, 100), seed)


def test_a_seed_repeats_and_rows_differ(target):
    logits = torch.zeros(1, 1000).expand(4, 1000)
    first, again, other = (call(target, ops.sample, logits, seed=seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 8


def test_without_a_seed_torchs_generator_decides(target):
    def draw():
        return call(target, ops.sample, torch.zeros(4, 1000))[0].tolist()

    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    assert draw() == first != second


def test_a_row_does_not_depend_on_the_rest_of_the_batch(target):
    given = {"logits": torch.randn(7, 301 if target.emulated else 40_001), "seed": torch.arange(7)}
    given |= mixed_settings(7)
    whole = call(target, ops.sample, **given)
    for rows in ([6], [0], [4, 2, 3]):
        part = call(target, ops.sample, **{name: x[rows] for name, x in given.items()})
        assert all(torch.equal(a, b[rows]) for a, b in zip(part, whole, strict=True))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("place", "poison", "message"),
    [
        (0, math.nan, "holds NaN"),
        (36, math.nan, "holds NaN"),
        (slice(None), math.nan, "holds NaN"),
        (20, math.inf, r"holds \+inf"),
        (slice(None), -math.inf, "is -inf everywhere"),
    ],
    ids=["first-nan", "last-nan", "all-nan", "inf", "all-banned"],
)
def test_a_row_with_no_distribution_is_reported(target, place, poison, message, settings):
    logits = torch.randn(3, 37)
    logits[1, place] = poison
    if target.device == "cpu":
        with pytest.raises(ValueError, match=f"row 1 of logits {message}"):
            call(target, ops.sample, logits, **settings)
    else:
        tokens, logp = call(target, ops.sample, logits, **settings)
        assert (tokens == -1).tolist() == logp.isnan().tolist() == [False, True, False]
