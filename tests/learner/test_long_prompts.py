"""A group past the micro-batch budget computes its prompt once, unless memory runs out."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
from learner import batches
from models.episodes import episode

from fastrl import Learner
from fastrl.learner.losses import pairwise_loss
from fastrl.models import lora
from fastrl.train.parts import Batch
from fastrl.train.ranked_pairs import RankedPairs
from fastrl.types import Trajectory, Turn

PROMPT, *ANSWERS = tiny.prompts(120, *[8] * 8)
GROUP = [episode(PROMPT, answer) for answer in ANSWERS]


def tree(sequences):
    return len({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids))})


def trained(loss=lambda out: out.logp.sum(), episodes=GROUP, together=None, **options):
    """Returns the tokens that were computed, and checks the gradient."""
    model = tiny.model(num_hidden_layers=6)
    theirs = batches.exact(model)
    sum(batches.distributions(theirs, each)[0].sum() for each in episodes).backward()
    learner = Learner(model, micro_batch_tokens=100, **options)
    metrics = learner.forward_backward(episodes, loss, together=together)
    batches.assert_close(batches.gradients(model), batches.gradients(theirs))
    return metrics["trained_tokens"]


@pytest.mark.parametrize("options", [{}, {"together": 8}, {"activation_checkpointing": True}], ids=str)
def test_the_trained_tokens_are_the_trees(options):
    assert trained(**options) == tree(t.token_ids for t in GROUP)


def large_groups():
    """Two groups that no micro-batch holds, with a small one between them."""
    return [
        replace(episode(prompt, answer), group=group, logprobs=[-6.0] * len(answer))
        for group, (prompt, count) in enumerate([(PROMPT[:40], 9), (PROMPT[5:9], 2), (PROMPT[50:85], 8)])
        for answer in tiny.prompts(*range(10, 10 + count), seed=group + 1)
    ]


@pytest.mark.parametrize(
    "options", [{}, {"lora_rank": 2, "activation_checkpointing": True}], ids=["full", "LoRA, recomputed"]
)
@pytest.mark.parametrize("family", ["llama", *tiny.FAMILIES])
def test_micro_batches_share_a_prompt_and_add_up_its_gradient(family, options):
    model, episodes = tiny.model(**tiny.FAMILIES.get(family, {})), large_groups()
    start = batches.exact(model)
    learner = Learner(model, micro_batch_tokens=30, reference=True, device="cpu", **options)
    with torch.no_grad():
        for parameter in [m.b for m in lora.matrices(model).values()] or model.parameters():
            parameter.add_(
                torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)), alpha=0.02
            )
    theirs, columns, sizes = batches.exact(model), batches.columns(episodes), []
    expected = batches.plain_loss(theirs, start, episodes, **columns)
    expected.backward()

    def loss(out, **columns):
        sizes.append(len(out.rows))
        return batches.loss(out, **columns)

    metrics = learner.forward_backward(episodes, loss, **columns)
    assert len(sizes) > 6
    # Each part has the prompt's last token, from which its first actions are predicted.
    assert 0 <= metrics["trained_tokens"] - tree(t.token_ids for t in episodes) < len(sizes)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-3)
    batches.assert_close(batches.gradients(model), batches.gradients(theirs), 5e-4)
    assert learner.evaluate(episodes, loss, **columns)["loss"] == pytest.approx(expected.item(), rel=1e-3)


def test_a_shared_prompt_in_bfloat16_gives_the_gradient_of_one_micro_batch():
    small, large = (Learner(tiny.model(), dtype="bfloat16", micro_batch_tokens=n) for n in (30, 1000))
    for learner in (small, large):
        learner.forward_backward(large_groups(), lambda out: out.logp.sum())
    batches.assert_close(batches.gradients(small.model), batches.gradients(large.model), 2e-2)


def test_the_prompt_learns_even_if_its_own_micro_batch_has_no_loss():
    model, episodes, used = tiny.model(), large_groups()[:9], []
    theirs = batches.exact(model)

    def first_only(out):
        if used:
            return torch.zeros(())
        used.extend(out.rows.tolist())
        return out.logp.sum()

    Learner(model, micro_batch_tokens=30).forward_backward(episodes, first_only)
    sum(batches.distributions(theirs, episodes[row])[0].sum() for row in used).backward()
    batches.assert_close(batches.gradients(model), batches.gradients(theirs))


@pytest.mark.parametrize("kind", ["dpo", "ipo"])
def test_a_ranking_of_any_size_costs_its_tree(kind):
    answers = large_groups()
    rankings = [[t for t in answers if t.group == group] for group in range(3)]
    pairs = [each for ranking in rankings for pair in itertools.combinations(ranking, 2) for each in pair]
    batch, options = (
        Batch(pairs, [2] * (len(pairs) // 2)),
        {"kind": kind, "beta": 0.5, "label_smoothing": 0.0},
    )
    small, large = (Learner(tiny.model(), micro_batch_tokens=n, reference=True) for n in (30, 1000))
    for learner in (small, large):
        learner.model.load_state_dict(tiny.model(seed=1).state_dict())
    expected = large.forward_backward(pairs, partial(pairwise_loss, **options), together=2)
    gradient, loss = batches.gradients(large.model), RankedPairs(small, options)
    small.step = lambda rate: {}
    measured, trained = loss.measure(batch), loss.update(batch, 0.0)
    assert trained.pop("trained_tokens") < 1.05 * expected.pop("trained_tokens")
    assert measured == trained == pytest.approx(expected, rel=1e-4)
    batches.assert_close(batches.gradients(small.model), gradient)


def test_each_answer_of_a_ranking_is_computed_once():
    rankings = [GROUP[:4], [episode(PROMPT[::-1], answer) for answer in ANSWERS[:3]]]
    pairs = [each for ranking in rankings for pair in itertools.combinations(ranking, 2) for each in pair]
    assert trained(episodes=pairs, together=2) == tree(t.token_ids for t in pairs)


def test_a_conversation_that_is_rewritten_at_each_turn_is_computed_once():
    """As by a template that drops the reasoning of earlier turns."""
    ids, turns, branches, history = [], [], [], []
    for question, thought, answer in zip(*(tiny.prompts(*[5] * 20, seed=i) for i in range(3)), strict=True):
        branches.append(len(ids))
        ids += [*history, *question, *thought, *answer]
        turns.append(Turn(len(ids) - 10, len(ids), None))
        history += question + answer
    conversation = Trajectory(ids, turns, [0.0] * 200, 0, branches=branches[1:])
    learner = Learner(tiny.model(), micro_batch_tokens=100)
    tokens = learner.forward_backward([conversation], lambda out: out.logp.sum())["trained_tokens"]
    assert tokens == tree(ids for ids, _ in conversation.sequences()) < len(ids) / 5


@pytest.mark.parametrize("answer", [8, 60], ids=["kept whole", "around a trunk"])
def test_the_group_is_split_if_memory_runs_out(answer):
    group = [episode(PROMPT, ids) for ids in tiny.prompts(*[answer] * 8)]
    failed = []

    def loss(out):
        if not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return out.logp.sum()

    with pytest.warns(RuntimeWarning, match="groups that are split"):
        assert trained(loss, group) == 8 * (119 + answer)
