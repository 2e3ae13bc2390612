"""The reference is every kernel's oracle, so it is held to definitions that share no code with it."""

import math

import pytest
import torch
from oracles import each_op, example, filtered_distribution

from fastrl import ops
from fastrl.ops import _linear_logprobs


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=1e-10)
    upstream = [torch.randn_like(x) for x in ours]
    grads = (torch.autograd.grad(outputs, leaves, upstream) for outputs in (ours, theirs))
    torch.testing.assert_close(*grads, atol=1e-12, rtol=1e-10)


def categorical(logits, tokens):
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(tokens), distribution.entropy()


def test_logprobs_match_torch_distributions():
    logits, tokens = doubles(3, 4, 50), torch.randint(50, (3, 4))
    ours = ops.logprobs_and_entropy(logits, tokens, temperature=0.7, backend="reference")
    assert_same_with_gradients(ours, categorical(logits / 0.7, tokens), [logits])


@pytest.mark.parametrize("tile", [1 << 24, 170, 1])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_linear_logprobs_scale_then_cap_then_temper(monkeypatch, softcap, tile):
    monkeypatch.setattr(_linear_logprobs, "_REFERENCE_TILE", tile)
    hidden, weight, bias, tokens = doubles(2, 5, 6), doubles(50, 6), doubles(50), torch.randint(50, (2, 5))
    options = {"temperature": 0.7, "logit_scale": 1.5, "softcap": softcap}
    ours = ops.linear_logprobs_and_entropy(hidden, weight, tokens, bias=bias, **options, backend="reference")
    logits = 1.5 * torch.nn.functional.linear(hidden, weight, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    assert_same_with_gradients(ours, categorical(logits / 0.7, tokens), [hidden, weight, bias])


def test_logprobs_match_trl():
    trl = pytest.importorskip("trl.trainer.utils")
    logits, tokens = doubles(3, 4, 50), torch.randint(50, (3, 4))
    theirs = trl.selective_log_softmax(logits, tokens), trl.entropy_from_logits(logits)
    assert_same_with_gradients(
        ops.logprobs_and_entropy(logits, tokens, backend="reference"), theirs, [logits]
    )


def test_gae_is_the_discounted_sum_of_td_errors():
    rewards, values = doubles(2, 6, 30).detach()
    mask, dones, bootstrap = torch.rand(6, 30) < 0.7, torch.rand(6, 30) < 0.1, doubles(6).detach()
    gamma, lam = 0.9, 0.8
    advantages, discounted = torch.zeros(2, 6, 30, dtype=torch.float64)
    for row in range(6):
        steps = mask[row].nonzero()[:, 0].tolist()
        following = [*values[row, steps[1:]], bootstrap[row]]
        for first, start in enumerate(steps):
            for distance, (step, next_value) in enumerate(zip(steps[first:], following[first:], strict=True)):
                error = (
                    rewards[row, step] + (0 if dones[row, step] else gamma * next_value) - values[row, step]
                )
                advantages[row, start] += (gamma * lam) ** distance * error
                discounted[row, start] += gamma**distance * rewards[row, step]
                if dones[row, step]:
                    break
            else:
                discounted[row, start] += gamma ** (len(steps) - first) * bootstrap[row]

    shared = {"gamma": gamma, "dones": dones, "bootstrap": bootstrap, "backend": "reference"}
    ours = (
        *ops.gae(rewards, values, mask, lam=lam, **shared),
        ops.discounted_returns(rewards, mask, **shared),
    )
    torch.testing.assert_close(ours, (advantages, (advantages + values) * mask, discounted))


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize(
    ("estimator", "divergence", "slope"),
    [
        ("k1", lambda d: d, lambda d: 1),
        ("k2", lambda d: d * d / 2, lambda d: d),
        ("k3", lambda d: math.exp(-d) - 1 + d, lambda d: 1 - math.exp(-d)),
    ],
)
def test_ppo_loss_matches_a_loop_over_tokens(estimator, divergence, slope, ratio):
    logp, mask = doubles(8, 9), torch.rand(8, 9) < 0.7
    old, ref, advantages, weights = doubles(4, 8, 9).detach()
    gaps, drifts = (logp - ref).tolist(), (logp - old).detach()
    totals, grad = torch.zeros(5, dtype=torch.float64), torch.zeros_like(old)
    for row, step in mask.nonzero().tolist():
        rho = math.exp(drifts[row, step] if ratio == "token" else drifts[row, mask[row]].mean())
        advantage, weight, gap = advantages[row, step].item(), weights[row, step].item(), gaps[row][step]
        clipped = rho > 1.3 if advantage > 0 else rho < 0.8
        dual_clipped = advantage < 0 and rho > 1.5
        gain = min(advantage * rho, advantage * min(max(rho, 0.8), 1.3))
        gain = max(gain, 1.5 * advantage) if advantage < 0 else gain
        terms = [
            0.1 * divergence(gap) - weight * gain,
            clipped,
            -drifts[row, step],
            dual_clipped,
            divergence(gap),
        ]
        totals += torch.tensor(terms, dtype=torch.float64)
        grad[row, step] = 0.1 * slope(gap) - (0 if clipped or dual_clipped else weight * advantage * rho)

    options = {"clip_high": 0.3, "dual_clip": 1.5, "kl_coef": 0.1, "kl_estimator": estimator, "ratio": ratio}
    ours = ops.ppo_loss(
        logp, old, advantages, mask, ref_logp=ref, weights=weights, **options, backend="reference"
    )
    assert totals.all()
    torch.testing.assert_close(torch.stack(ours), totals / mask.sum())
    torch.testing.assert_close(torch.autograd.grad(ours.loss, logp)[0], grad / mask.sum())


def test_value_loss_matches_the_textbook_formula():
    values, (old, returns), mask = doubles(4, 9), doubles(2, 4, 9).detach(), torch.rand(4, 9) < 0.7
    bounded = old + (values - old).clamp(-0.5, 0.5)
    theirs = 0.5 * torch.maximum((values - returns) ** 2, (bounded - returns) ** 2)[mask].mean()
    ours = ops.value_loss(values, old, returns, mask, clip=0.5, backend="reference").loss
    assert_same_with_gradients([ours], [theirs], [values])


@pytest.mark.parametrize(
    "settings", [(1.0, 7, 1.0, 0.0), (0.7, 40, 0.8, 0.0), (1.0, 40, 1.0, 0.1), (2.0, 15, 0.9, 0.3)], ids=str
)
def test_filters_keep_what_transformers_keeps(settings):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    names = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for logits in doubles(5, 1, 40).detach():
        scores = logits
        for name, value in zip(names.values(), settings, strict=True):
            scores = getattr(warpers, f"{name}LogitsWarper")(value)(None, scores)
        theirs = scores[0].softmax(0)
        torch.testing.assert_close(filtered_distribution(logits[0], *settings), theirs)

        options = dict(zip(names, settings, strict=True))
        tokens, _ = ops.sample(logits.expand(3000, 40), **options, seed=0, backend="reference")
        assert tokens.unique().tolist() == theirs.nonzero()[:, 0].tolist()


@each_op
def test_float64_in_gives_float64_out(name):
    case = example(name)
    tensors = {key: x.double() if x.is_floating_point() else x for key, x in case.tensors.items()}
    assert {x.dtype for x in case._replace(tensors=tensors).run("reference")} - {torch.int64} == {
        torch.float64
    }
