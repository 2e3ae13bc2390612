"""Random shapes, views and settings, and laws that need no oracle."""

import pytest
import torch
from oracles import (
    DTYPES,
    FLAG_DTYPES,
    LAYOUTS,
    assert_close,
    call,
    conform,
    filtered_distribution,
    hidden_by,
)

from fastrl import ops

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

dtypes, flag_dtypes = st.sampled_from(DTYPES), st.sampled_from(FLAG_DTYPES)
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)
temperatures, fractions = st.floats(0.25, 4, width=32), st.floats(0, 1, width=32, allow_subnormal=False)


def property_test(test):
    """Runs `test(target, draw)` on seeded examples, fewer of them where kernels are emulated."""

    def run(target):
        @hypothesis.settings(max_examples=4 if target.emulated else 25, database=None)
        @hypothesis.given(st.data(), st.integers(0, 2**31))
        def examples(data, seed):
            torch.manual_seed(seed)
            test(target, data.draw)

        examples()

    return run


def batch_shape(draw, steps=70):
    return draw(st.integers(0, 3)), draw(st.integers(0, steps))


@property_test
def test_logprobs_conform(target, draw):
    batch, vocab = draw(st.lists(st.integers(0, 2), max_size=3)), draw(st.integers(1, 600))
    logits, tokens = (4 * torch.randn(*batch, vocab)).to(draw(dtypes)), torch.randint(vocab, batch)
    logits[..., : draw(st.integers(0, vocab - 1))] = -torch.inf
    tokens[torch.rand(batch) < 0.2] = -100
    views = draw(layouts)(logits).requires_grad_(), draw(layouts)(tokens)
    conform(target, ops.logprobs_and_entropy, *views, temperature=draw(temperatures), grad_floor=4)


@property_test
def test_linear_logprobs_equal_logprobs_of_the_product(target, draw):
    rows, width, vocab = draw(st.integers(0, 9)), draw(st.integers(1, 40)), draw(st.integers(1, 200))
    hidden, weight = (draw(layouts)(torch.randn(n, width).div(2).to(draw(dtypes))) for n in (rows, vocab))
    tokens, temperature = torch.randint(vocab, (rows,)), draw(temperatures)
    fused = call(target, ops.linear_logprobs, hidden, weight, tokens, temperature=temperature)
    logits = hidden.double() @ weight.double().T
    assert_close(fused, ops.logprobs(logits, tokens, temperature=temperature, backend="reference"), ulps=64)


@property_test
def test_gae_conforms(target, draw):
    shape = batch_shape(draw)
    mask, dones = ((torch.rand(shape) < draw(fractions)).to(draw(flag_dtypes)) for _ in range(2))
    rewards, values = map(draw(layouts), hidden_by(mask, *torch.randn(2, *shape).to(draw(dtypes))))
    options = {"gamma": draw(fractions), "lam": draw(fractions), "bootstrap": torch.randn(shape[0])}
    conform(target, ops.gae, rewards, values, mask, dones=dones, **options)


@property_test
def test_at_lambda_one_returns_do_not_depend_on_values(target, draw):
    shape, gamma = batch_shape(draw), draw(fractions)
    (rewards, values), mask = torch.randn(2, *shape), torch.rand(shape) < draw(fractions)
    _, returns = call(target, ops.gae, rewards, values, mask, gamma=gamma, lam=1.0)
    assert_close(returns, call(target, ops.discounted_returns, rewards, mask, gamma=gamma), floor=4)


@property_test
def test_losses_conform(target, draw):
    shape = batch_shape(draw)
    mask = (torch.rand(shape) < draw(fractions)).to(draw(flag_dtypes))
    trained, old, goal, ref = hidden_by(mask, *torch.randn(4, *shape).mul(0.3).to(draw(dtypes)))
    inputs = (draw(layouts)(trained).requires_grad_(), old, goal, mask)
    shared = {
        "clip": draw(st.sampled_from([0.05, 0.2, 2.0])),
        "reduction": draw(st.sampled_from(["token_mean", "sequence_mean", "sequence_sum", "constant"])),
        "max_length": 70,
        "grad_floor": 0.01,
    }
    policy = {
        "dual_clip": draw(st.sampled_from([None, 1.2, 3.0])),
        "kl_coef": draw(fractions),
        "kl_estimator": draw(st.sampled_from(["k1", "k2", "k3"])),
        "ratio": draw(st.sampled_from(["token", "sequence"])),
    }
    conform(target, ops.ppo_loss, *inputs, ref_logp=ref, **policy, **shared)
    conform(target, ops.value_loss, *inputs, **shared)


@property_test
def test_a_sampled_token_survives_the_filters(target, draw):
    logits = torch.randn(draw(st.integers(1, 300))).mul(4).round().div(2).to(draw(dtypes))  # many ties
    logits[: draw(st.integers(0, len(logits) - 1))] = -torch.inf
    settings = {"temperature": draw(temperatures), "top_k": draw(st.integers(0, 20))}
    top_p, min_p = draw(fractions), draw(fractions)
    rows = logits.expand(3 if target.emulated else 200, -1)
    tokens, _ = call(target, ops.sample, rows, **settings, top_p=top_p, min_p=min_p)
    assert filtered_distribution(logits, **settings, top_p=top_p + 1e-6, min_p=min_p - 1e-6)[tokens].all()
