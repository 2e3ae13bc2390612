"""The RL update against a padded transformers pass in float64, with each loss written out."""

import copy
import math
from dataclasses import replace

import pytest
import tiny
import torch
from torch.nn.utils.rnn import pad_sequence
from train.updates import make_update

from fastrl.algorithms import Algorithm, Estimate
from fastrl.types import Trajectory, Turn

ONE_TURN = ["dr_grpo", "grpo", "rloo", "reinforce++", "dapo", "gspo"]  # test_turn_credit.py has the others
MAX_TOKENS, TEMPERATURE = 10, 0.7
REWARDS = [[1, 0, None, 0.25], [0.5, 0.5, 0.5], [0, 2, -1], [None, None]]  # the second group is flat
LENGTHS = [[1, 9, 3, 10], [2, 5, 4], [6, 3, 7], [2, 2]]


def padded_logprobs(model, trajectories):
    ids = pad_sequence([torch.tensor(t.token_ids) for t in trajectories], batch_first=True)
    seen = torch.arange(ids.shape[1]) < torch.tensor([len(t.token_ids) for t in trajectories])[:, None]
    logits = model(input_ids=ids, attention_mask=seen.long()).logits[:, :-1]
    logp = (logits / TEMPERATURE).log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    return [
        row[t.turns[0].start - 1 : len(t.token_ids) - 1] for row, t in zip(logp, trajectories, strict=True)
    ]


@torch.no_grad()
def as_sampled(model, trajectories, noise=0.5):
    """With log-probs as far off as a poor sampler's, so that importance weights and their cap matter."""
    return [
        replace(t, logprobs=(logp + noise * torch.randn_like(logp)).tolist())
        for t, logp in zip(trajectories, padded_logprobs(model, trajectories), strict=True)
    ]


def episodes(rewards=REWARDS):
    result = []
    for group, prompt in enumerate(tiny.prompts(5, 8, 3, 4)):
        # Few distinct tokens, so that completions share their beginnings too.
        for reward, completion in zip(rewards[group], tiny.prompts(*LENGTHS[group], vocab=6), strict=True):
            ids = prompt + completion
            result.append(Trajectory(ids, [Turn(len(prompt), len(ids), reward)], [], group))
    return result


def naive_advantages(name, trajectories, penalties):
    rewards = torch.tensor([t.reward for t in trajectories], dtype=torch.float64)
    if name == "reinforce++":
        returns = [r - p.flip(0).cumsum(0).flip(0) for r, p in zip(rewards, penalties, strict=True)]
        every = torch.cat(returns)
        return [(r - every.mean()) / (every.var() + 1e-8).sqrt() for r in returns]
    if name == "rloo":
        rewards = rewards - torch.stack([p.sum() for p in penalties])
    if name == "dapo":
        rewards = rewards - torch.tensor([max(0, len(t.logprobs) - 8) / 2 for t in trajectories])
    result = []
    for reward, t in zip(rewards, trajectories, strict=True):
        group = rewards[[other.group == t.group for other in trajectories]]
        baseline = (group.sum() - reward) / (len(group) - 1) if name == "rloo" else group.mean()
        result.append((reward - baseline) / (1 if name in ("rloo", "dr_grpo") else group.std() + 1e-6))
    return result


def naive_loss(name, kl_coef, model, old_model, reference, trajectories):
    trajectories = [t for t in trajectories if t.reward is not None]
    with torch.no_grad():
        olds, refs = padded_logprobs(old_model, trajectories), padded_logprobs(reference, trajectories)
    penalties = [kl_coef * (old - ref) for old, ref in zip(olds, refs, strict=True)]
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(name, (0.2, 0.2))
    advantages, rows = naive_advantages(name, trajectories, penalties), []
    columns = (trajectories, padded_logprobs(model, trajectories), olds, refs, advantages)
    for t, logp, old, ref, advantage in zip(*columns, strict=True):
        log_ratio = logp - old
        if name == "gspo":
            log_ratio = log_ratio.mean().detach() + logp - logp.detach()
        ratio = log_ratio.exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        loss = loss * (old - torch.tensor(t.logprobs)).exp().clamp(max=2)
        if name not in ("rloo", "reinforce++"):
            loss = loss + kl_coef * ((ref - logp).exp() - 1 - (ref - logp))
        rows.append(loss)
    if name in ("grpo", "gspo"):
        return torch.stack([row.mean() for row in rows]).mean()
    if name in ("dapo", "reinforce++"):
        return torch.cat(rows).mean()
    return torch.cat(rows).sum() / len(rows) / (MAX_TOKENS if name == "dr_grpo" else 1)


def update_of(model, **settings):
    return make_update(model, max_tokens=MAX_TOKENS, temperature=TEMPERATURE, **settings)


def record_updates(update):
    """Fills with the model, as float64, and its gradient just before each optimiser step."""
    updates, learner = [], update.learner

    def record(*_):
        gradient = torch.cat([p.grad.to_dense().flatten() for p in learner.model.parameters()])
        updates.append((copy.deepcopy(learner.model).double(), gradient))

    learner.optimizer.register_step_pre_hook(record)
    return updates


def gradient_of(loss, model):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def assert_same_gradient(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@torch.no_grad()
def drift(model):
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)


@pytest.mark.parametrize("kl_coef", [0, 0.3])
@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "llama") for name in ONE_TURN), ("dr_grpo", "gpt2"), ("rloo", "qwen3")]
)
def test_any_split_gives_the_gradient_of_a_naive_pass(name, kind, kl_coef):
    reference = tiny.model(kind, tie_word_embeddings=kind != "llama")
    model = copy.deepcopy(reference)
    drift(model)
    batch, exact = as_sampled(model, episodes()), copy.deepcopy(model).double()
    loss = naive_loss(name, kl_coef, exact, exact, copy.deepcopy(reference).double(), batch)
    expected = gradient_of(loss, exact)
    for budget in (1, 25, 1000):
        update = update_of(
            copy.deepcopy(reference), algorithm=name, kl_coef=kl_coef, micro_batch_tokens=budget
        )
        update.learner.model.load_state_dict(model.state_dict())
        updates = record_updates(update)
        metrics = update(batch)
        assert_same_gradient(updates[0][1], expected)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)


@pytest.mark.parametrize("name", ONE_TURN)
def test_later_epochs_clip_against_the_first(name):
    rate = 6.5e-7 if name == "gspo" else 2e-3  # so that the second epoch clips some tokens, and not all
    update = update_of(tiny.model(), algorithm=name, epochs=2, learning_rate=rate, micro_batch_tokens=25)
    batch, updates = as_sampled(update.learner.model, episodes()), record_updates(update)
    assert 0.1 < update(batch)["clip_fraction"] < 0.99
    assert len(updates) == 2
    first = updates[0][0]
    for model, gradient in updates:
        assert_same_gradient(gradient, gradient_of(naive_loss(name, 0, model, first, first, batch), model))


@pytest.mark.parametrize("max_grad_norm", [0.01, 1000])
def test_steps_equal_clip_grad_norm_and_plain_adamw(max_grad_norm):
    update = update_of(tiny.model(), learning_rate=1e-3, weight_decay=0.1, max_grad_norm=max_grad_norm)
    plain, updates = tiny.model(), record_updates(update)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, foreach=False)
    sizes = [parameter.numel() for parameter in plain.parameters()]
    for scale in (1, 30, 0.2, 5):  # Adam would not notice a clip that was the same at every step
        rewards = [[r and r * scale for r in group] for group in REWARDS]
        update(as_sampled(update.learner.model, episodes(rewards)))
        for parameter, gradient in zip(plain.parameters(), updates[-1][1].split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm)
        assert (norm > max_grad_norm) == (max_grad_norm < 1)
        optimizer.step()
        torch.testing.assert_close(update.learner.model.state_dict(), plain.state_dict(), atol=2e-6, rtol=0)


def test_flat_groups_cost_nothing_unless_the_kl_term_needs_them():
    batch = as_sampled(tiny.model(), episodes())

    def tokens(trajectories, **settings):
        return update_of(tiny.model(), **settings)(trajectories)["trained_tokens"]

    assert tokens(batch) == tokens([t for t in batch if t.group != 1]) < tokens(batch, kl_coef=0.1)


@pytest.mark.parametrize("name", ["dr_grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize("reward", [0, None])
def test_a_batch_without_signal_leaves_the_weights_alone(name, reward):
    update = update_of(tiny.model(), algorithm=name, kl_coef=0.1, learning_rate=0.1)
    rewards = [[reward] * len(group) for group in REWARDS]
    assert update(as_sampled(update.learner.model, episodes(rewards), noise=0.01))["loss"] == 0
    torch.testing.assert_close(update.learner.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_a_stop_token_that_is_also_the_padding_is_trained():
    model = tiny.model(pad_token_id=tiny.EOS)
    batch = [
        Trajectory([5, 2, 6, 7, 8, 2], [Turn(3, 6, 1.0)], [], 0),
        Trajectory([5, 2, 6, 7, 8, 9, 9, 9], [Turn(3, 8, 0.0)], [], 0, terminated=False),
    ]
    batch, update = as_sampled(model, batch, noise=0), update_of(model, learning_rate=1e-3)
    updates = record_updates(update)
    assert update(batch)["sampler_gap"] < 1e-4
    exact, gradient = updates[0]
    assert_same_gradient(gradient, gradient_of(naive_loss("dr_grpo", 0, exact, exact, exact, batch), exact))
    assert padded_logprobs(model, batch)[0][-1] > batch[0].logprobs[-1]


@pytest.mark.parametrize("huge", [1e38, math.inf])
def test_a_gradient_that_overflows_never_reaches_the_weights(huge):
    update = update_of(tiny.model())
    batch = as_sampled(update.learner.model, episodes([[huge, -1e38, 0, 0], *REWARDS[1:]]))
    with pytest.warns(RuntimeWarning, match="this update is skipped"):
        update(batch)
    torch.testing.assert_close(update.learner.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)
    assert not any(x.any() for state in update.learner.optimizer.state.values() for x in state.values())
    assert all(parameter.grad is None for parameter in update.learner.model.parameters())


@pytest.mark.parametrize(("name", "kl_coef"), [("grpo", 0.3), ("dapo", 0), ("rloo", 0.3)])
def test_each_minibatch_steps_on_its_own_groups_against_the_weights_before_the_first(name, kl_coef):
    settings = {"algorithm": name, "kl_coef": kl_coef, "learning_rate": 5e-4, "micro_batch_tokens": 25}
    update = update_of(tiny.model(), minibatches=2, epochs=2, **settings)
    batch, updates = as_sampled(update.learner.model, episodes()), record_updates(update)
    assert update(batch)["clip_fraction"] > 0
    first, halves = updates[0][0], [[t for t in batch if t.group // 2 == half] for half in (0, 1)]
    for (model, gradient), own in zip(updates, halves * 2, strict=True):
        assert_same_gradient(
            gradient, gradient_of(naive_loss(name, kl_coef, model, first, first, own), model)
        )


def test_against_the_sampler_later_minibatches_need_no_pass_for_their_old_log_probs():
    update = update_of(tiny.model(), algorithm="cispo", minibatches=2, clip_high=0.2, learning_rate=2e-3)
    batch, updates = as_sampled(update.learner.model, episodes()), record_updates(update)
    update.learner.logprobs = None
    assert 0 < update(batch)["clip_fraction"] < 1
    for half, (model, gradient) in enumerate(updates):
        own = [t for t in batch if t.group // 2 == half and t.reward is not None]
        columns = (own, padded_logprobs(model, own), naive_advantages("grpo", own, None))
        losses = [
            -(logp.detach() - torch.tensor(t.logprobs)).exp().clamp(max=1.2) * advantage * logp
            for t, logp, advantage in zip(*columns, strict=True)
        ]
        assert_same_gradient(gradient, gradient_of(torch.cat(losses).mean(), model))
    assert len(updates) == 2


def test_the_entropy_bonus_is_a_mean_over_all_tokens_also_of_flat_groups():
    update = update_of(tiny.model(), entropy_coef=0.4, micro_batch_tokens=25)
    batch, updates = as_sampled(update.learner.model, episodes()), record_updates(update)
    metrics, ((model, gradient),) = update(batch), updates
    cuts = [(t.token_ids, t.turns[0].start) for t in batch if t.reward is not None]
    logp = torch.cat([tiny.logprobs(model, ids[:cut], ids[cut:], TEMPERATURE) for ids, cut in cuts])
    entropy = -(logp.exp() * logp).sum(1).mean()
    assert metrics["policy_entropy"] == pytest.approx(entropy.item(), rel=1e-5)
    loss = naive_loss("dr_grpo", 0, model, model, model, batch) - 0.4 * entropy
    assert_same_gradient(gradient, gradient_of(loss, model))


@pytest.mark.parametrize(("name", "divisor"), [("dr_grpo", 3 * MAX_TOKENS), ("cispo", 1 + 9)])
def test_a_masked_episode_stays_in_the_baseline_and_counts_as_an_episode_but_has_no_tokens(name, divisor):
    update = update_of(tiny.model(), algorithm=name, mask_truncated=True)
    batch = [t for t in as_sampled(update.learner.model, episodes(), noise=0)[:4] if t.reward is not None]
    updates = record_updates(update)
    update([*batch[:2], replace(batch[2], terminated=False)])
    ((model, gradient),) = updates
    advantages = naive_advantages("grpo" if name == "cispo" else name, batch, None)
    loss = -sum(
        logp.sum() * a for logp, a in zip(padded_logprobs(model, batch[:2]), advantages, strict=False)
    )
    assert_same_gradient(gradient, gradient_of(loss / divisor, model))
    with pytest.warns(RuntimeWarning, match="left nothing to learn from"):
        assert update([replace(t, terminated=False) for t in batch])["trained_tokens"] == 0


def test_what_an_algorithm_gives_an_unscored_episode_is_ignored():
    gradients = []
    for own in (Algorithm(lambda batch: batch.rewards), Algorithm(lambda batch: batch.rewards.nan_to_num())):
        update = update_of(tiny.model(), own=own)
        updates = record_updates(update)
        update(as_sampled(tiny.model(), episodes(), noise=0))
        gradients.append(updates[0][1])
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (Algorithm(lambda batch: batch.rewards.tolist()), "must return a tensor"),
        (Algorithm(lambda batch: batch.rewards.mean()), r"a shape of \[\] for 12 episodes of up to 10"),
        (Algorithm(lambda batch: batch.mask.T), r"a shape of \[10, 12\]"),
        (Algorithm(lambda batch: batch.rewards, critic=True), "must return an Estimate"),
        (Algorithm(lambda batch: Estimate(*[batch.rewards] * 3), critic=True), r"a shape of \[12\]"),
        (Algorithm(lambda batch: batch.rewards, surrogate=lambda x, *_: (x.sum(1), x > 0)), "the surrogate"),
    ],
)
def test_an_algorithm_that_returns_something_else_is_refused(own, message):
    with pytest.raises(ValueError, match=message):
        update_of(tiny.model(), own=own)(as_sampled(tiny.model(), episodes()))
