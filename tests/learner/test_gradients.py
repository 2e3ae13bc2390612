"""A Learner computes what transformers and plain autograd do."""

import copy
import functools

import pytest
import tiny
import torch
from learner import batches
from learner.batches import assert_close, episodes, gradients
from transformers import AutoConfig, AutoModelForSequenceClassification

from fastrl import Learner
from fastrl.learner import RejectedUpdate, reward_head
from fastrl.learner.losses import pairwise_loss, reward_loss, supervised_loss, value_loss
from fastrl.types import Trajectory

MODELS = {
    "llama-tied": {"tie_word_embeddings": True},
    "qwen3": {"kind": "qwen3"},
    "gpt2": {"kind": "gpt2"},
    "gemma2": {"kind": "gemma2"},
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("tokens", "recomputed"), [(1, False), (40, True)])
def test_steps_are_those_of_plain_autograd_and_adamw(kind, tokens, recomputed):
    model = tiny.model(**MODELS[kind])
    theirs, start = batches.exact(model), batches.exact(model)
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1)
    options = {"micro_batch_tokens": tokens, "activation_checkpointing": recomputed, "temperature": 0.7}
    learner = Learner(model, learning_rate=1.0, weight_decay=0.1, max_grad_norm=0.05, **options)
    for step in range(2):
        for call in range(2):  # calls add up
            batch = episodes(2, 2 * step + call)
            metrics = learner.forward_backward(batch, batches.loss, **batches.columns(batch))
            expected = batches.plain_loss(theirs, start, batch, **batches.columns(batch), temperature=0.7)
            expected.backward()
            assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-3)
            assert metrics["episodes"] == len(batch)
        assert_close(gradients(model), gradients(theirs), 2e-3 if step else 1e-4)
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.05).item()
        assert learner.step(1e-3) == pytest.approx({"grad_norm": norm, "learning_rate": 1e-3}, rel=2e-3)
        assert norm > 0.05
        optimizer.step()
        optimizer.zero_grad()
        assert not gradients(model)
    moved = [torch.cat([p.flatten() for p in m.parameters()]).double() for m in (model, theirs, start)]
    assert (moved[0] - moved[1]).norm() < 0.02 * (moved[1] - moved[2]).norm()


def test_logprobs_are_by_episode_and_action_with_zeros_after():
    model, batch = tiny.model(), episodes()
    batch.insert(2, Trajectory([5, 6], [], [], 7))
    logp = Learner(model, micro_batch_tokens=30).logprobs(batch)
    assert logp.shape == (len(batch), max(len(t.logprobs) for t in batch))
    assert not logp.requires_grad
    for row, episode in zip(logp, batch, strict=True):
        count = len(episode.logprobs)
        assert not row[count:].any()
        if count:
            torch.testing.assert_close(row[:count], batches.distributions(model, episode)[0].detach())


def test_inactive_episodes_are_counted_but_not_computed():
    batch, results = episodes(), []
    advantages = torch.tensor([1.0, -1, 0, 0, 0, 0, 2, 0, 1])

    def loss(out, advantages):
        return -(out.logp * advantages[:, None]).sum() / out.total_actions

    for active in (None, advantages != 0):
        learner = Learner(tiny.model())
        metrics = learner.forward_backward(batch, loss, active=active, advantages=advantages)
        results.append((metrics, gradients(learner.model)))
    assert results[1][0]["trained_tokens"] < 0.7 * results[0][0]["trained_tokens"]
    assert_close(results[1][1], results[0][1])


def test_with_nothing_to_learn_from_a_step_changes_nothing():
    learner = Learner(tiny.model(), weight_decay=1.0)
    assert learner.forward_backward([], supervised_loss) == {"loss": 0.0, "trained_tokens": 0}
    assert learner.logprobs([]).shape == (0, 0)
    assert (learner.step()["grad_norm"], learner.updates) == (0.0, 0)


@pytest.mark.parametrize("options", [{}, {"reference": True}, {"lora_rank": 2}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("loaded", [False, True])
def test_the_reference_is_the_start_whenever_it_is_first_asked_for(options, loaded, tmp_path):
    make = functools.partial(Learner.from_pretrained, tiny.save(tmp_path)) if loaded else None
    learner, batch = (
        (make or functools.partial(Learner, tiny.model()))(learning_rate=1e-2, **options),
        episodes(),
    )
    start = learner.logprobs(batch)
    learner.forward_backward(batch, supervised_loss)
    learner.step()
    assert torch.equal(learner.logprobs(batch, reference=True), start)
    assert (learner.logprobs(batch) - start).sum() > 1


def test_a_reference_whose_folder_has_changed_is_refused(tmp_path):
    learner = Learner.from_pretrained(tiny.save(tmp_path))
    tiny.save(tmp_path, seed=1)
    with pytest.raises(ValueError, match="have changed since"):
        learner.logprobs(episodes(), reference=True)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_bfloat16_products_give_float32_gradients_near_the_exact_ones(options):
    batch, results = episodes(), []
    for dtype in ("float32", "bfloat16"):
        learner = Learner(tiny.model(), dtype=dtype, **options)
        learner.forward_backward(batch, supervised_loss)
        results.append(torch.cat([grad.flatten() for grad in gradients(learner.model).values()]))
    assert results[1].dtype == torch.float32
    assert 1e-4 < (results[1] - results[0]).norm() / results[0].norm() < 0.1
    assert learner.model.lm_head.weight.dtype == (torch.bfloat16 if options else torch.float32)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_the_value_head_learns_at_its_own_rate(options):
    model, batch = tiny.model(tie_word_embeddings=True), episodes()
    learner = Learner(model, value_head=True, learning_rate=1e-4, head_learning_rate=1e-2, **options)
    returns = torch.ones(len(batch), 30)

    def loss(out, returns):
        return value_loss(out, out.values.detach(), returns, clip=10.0)

    before = learner.forward_backward(batch, loss, returns=returns)["loss"]
    learner.step(0.5e-4)
    assert learner.state_dict()["weight/fastrl_head.bias"].item() == pytest.approx(0.5e-2, rel=1e-3)
    assert learner.evaluate(batch, loss, returns=returns)["loss"] < before == pytest.approx(0.5)


def test_pairs_stay_together_and_give_the_dpo_loss():
    model, batch = tiny.model(), episodes(4, size=2)
    start = batches.exact(model)
    learner = Learner(model, micro_batch_tokens=1)
    model.load_state_dict(tiny.model(seed=1).state_dict())
    theirs = batches.exact(model)
    metrics = learner.forward_backward(batch, pairwise_loss, together=2)
    ratios = [
        batches.distributions(theirs, t)[0].sum() - batches.distributions(start, t)[0].sum() for t in batch
    ]
    margins = 0.1 * (torch.stack(ratios[::2]) - torch.stack(ratios[1::2]))
    expected = -torch.nn.functional.logsigmoid(margins).mean()
    expected.backward()
    assert (metrics["loss"], metrics["margin"]) == pytest.approx(
        (expected.item(), margins.mean().item()), 1e-4
    )
    assert_close(gradients(model), gradients(theirs))


def classifier(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=tiny.VOCAB, num_labels=1, pad_token_id=0, **sizes)
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_reward_model_fits_rankings_and_can_be_centred(kind):
    model, rows = classifier(kind), tiny.prompts(4, 7, 5, 3, 9)
    theirs, pairs = batches.exact(model), [[(0, 1), (0, 2), (2, 1)], [(1, 0)]]
    learner, batch = Learner(model, micro_batch_tokens=20), [reward_head.to_score(row) for row in rows]
    metrics = learner.forward_backward(batch, functools.partial(reward_loss, pairs=pairs), together=[3, 2])
    s = torch.cat([theirs(input_ids=torch.tensor([row])).logits[0] for row in rows])
    losses = -torch.nn.functional.logsigmoid(s[[0, 0, 2, 4]] - s[[1, 2, 1, 3]])
    expected = (losses[:3].mean() + losses[3]) / 2
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients(model), gradients(theirs), 1e-3)
    with reward_head.shifted(learner, reward_head.mean_offset(learner, batch)):
        assert learner.forward(batch, lambda out: [out.scores])[0].mean().abs() < 1e-6


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    model = tiny.model()
    learner, before = Learner(model), copy.deepcopy(model.state_dict())

    def step():
        learner.forward_backward(episodes(1), lambda out: out.logp.sum() * torch.inf)
        learner.step()

    for _ in range(9):
        with pytest.warns(RuntimeWarning, match="skipped"):
            step()
    with pytest.raises(RejectedUpdate):
        step()
    assert_close(model.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: x.forward_backward([b], supervised_loss), "episode 0 must be .* join them"),
        (lambda x, b: x.forward_backward(b, supervised_loss, x=torch.ones(2)), r"column x has shape \[2\]"),
        (lambda x, b: x.forward_backward(b, supervised_loss, x=torch.ones(9, 1)), "one for each action"),
        (lambda x, b: x.forward_backward(b, supervised_loss, active=[True]), "there are 9 episodes"),
        (lambda x, b: x.forward_backward(b, supervised_loss, together=2), "does not divide 9"),
        (lambda x, b: x.forward_backward(b[:2], pairwise_loss), "needs together=2"),
        (lambda x, b: x.forward_backward(b, lambda out: out.logp), "must be a scalar"),
        (lambda x, b: x.forward_backward(b, lambda out: 1.0), "must return a tensor"),
        (lambda x, b: x.forward_backward(b, lambda out: out.values.sum()), "value_head=True"),
        (lambda x, b: x.logprobs(b, reference=True), "keeps no reference"),
        (lambda x, b: x.step(-1.0), "learning_rate"),
        (lambda x, b: Learner("gpt2"), "from_pretrained"),
        (lambda x, b: Learner(x.model, dtype="float16"), "dtype must be"),
        (lambda x, b: Learner(x.model, fsdp=True), "torchrun"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Learner(tiny.model(), reference=False), episodes())


def test_a_loss_that_fails_midway_leaves_no_part_of_a_gradient():
    learner = Learner(tiny.model(), micro_batch_tokens=1)
    with pytest.raises(ZeroDivisionError):
        learner.forward_backward(episodes(), lambda out: out.logp.sum() * (1 / (out.rows.item() - 5)))
    assert not gradients(learner.model)
