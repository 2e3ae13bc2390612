import copy
from functools import partial

import pytest
import tiny
import torch

from fastrl import Learner
from fastrl.learner.losses import pairwise_loss
from fastrl.types import Trajectory, Turn

ROWS = [
    {"prompt": "the sky is", "chosen": " blue", "rejected": " black and white"},
    {"prompt": "2 + 2 =", "chosen": " 4, of course", "rejected": " 5"},
    {"prompt": "the sky is", "chosen": " up", "rejected": " blue"},
]


def answer(prompt, completion):
    ids = [*prompt, *completion]
    return Trajectory(ids, [Turn(len(prompt), len(ids), None)], [0.0] * len(completion), 0)


def encoded(rows=ROWS):
    encode = tiny.tokenizer().encode
    return [
        tuple(
            answer(encode(row["prompt"]), [*encode(row[side]), tiny.EOS]) for side in ("chosen", "rejected")
        )
        for row in rows
    ]


def moved_learner(kind="llama", budget=None):
    """Its policy is no longer its reference."""
    learner = Learner(tiny.model(kind), micro_batch_tokens=budget, reference=True)
    learner.model.load_state_dict(tiny.model(kind, seed=1).state_dict())
    return learner


def on_pairs(call, pairs, **options):
    return call([answer for pair in pairs for answer in pair], partial(pairwise_loss, **options), together=2)


def gradient(model):
    return torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("ours", "theirs"), [("dpo", "sigmoid"), ("ipo", "ipo"), ("slic", "hinge")])
def test_loss_and_gradient_are_those_of_trl(ours, theirs, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    learner = moved_learner()
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        copy.deepcopy(learner.model),
        tiny.model(),
        trl.DPOConfig(str(tmp_path), loss_type=[theirs], beta=0.3, **settings),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
    )
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()

    figures = on_pairs(learner.forward_backward, encoded(), kind=ours, beta=0.3)
    assert figures["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert gradient(learner.model).norm() > 0.1
    torch.testing.assert_close(gradient(learner.model), gradient(trainer.model), rtol=1e-3, atol=1e-5)
    for name, logged in [("margin", "margins"), ("accuracy", "accuracies"), ("chosen_reward", "chosen")]:
        assert figures[name] == pytest.approx(trainer._metrics["eval"][f"rewards/{logged}"][0], abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_smoothed_loss_against_transformers_however_the_batch_is_split(kind):
    def log_ratio(learner, trajectory):
        prompt, ids = (trajectory.token_ids[: trajectory.turns[0].start], trajectory.token_ids)
        tokens = ids[len(prompt) :]
        policy, reference = (tiny.logprobs(m, prompt, tokens) for m in (learner.model, tiny.model(kind)))
        return (policy - reference)[range(len(tokens)), tokens].sum()

    oracle = moved_learner(kind)
    chance = torch.stack(
        [0.1 * (log_ratio(oracle, a) - log_ratio(oracle, b)) for a, b in encoded()]
    ).sigmoid()
    expected = -(0.8 * chance.log() + 0.2 * (1 - chance).log()).mean()
    expected.backward()
    for budget in (1, 45, 1000):
        learner = moved_learner(kind, budget)
        assert on_pairs(learner.evaluate, encoded(), label_smoothing=0.2)["loss"] == pytest.approx(
            expected.item(), rel=1e-5
        )
        on_pairs(learner.forward_backward, encoded(), label_smoothing=0.2)
        torch.testing.assert_close(gradient(learner.model), gradient(oracle.model), rtol=1e-3, atol=1e-6)


def test_a_prompt_is_computed_once_even_over_the_budget():
    (prompt,) = tiny.prompts(50)
    pair = (answer(prompt, [5, 6, 7]), answer(prompt, [8, 9]))
    assert on_pairs(moved_learner(budget=10).forward_backward, [pair])["trained_tokens"] == 50 + 2 + 1


def test_updates_raise_the_chosen_answers():
    learner = Learner(tiny.model(), learning_rate=3e-3, micro_batch_tokens=1, reference=True)
    assert on_pairs(learner.evaluate, encoded())["accuracy"] == pytest.approx(0.5)
    for _ in range(5):
        on_pairs(learner.forward_backward, encoded())
        learner.step()
    assert on_pairs(learner.evaluate, encoded())["accuracy"] == pytest.approx(1)


def test_bad_settings_and_empty_answers_are_refused():
    with pytest.raises(ValueError, match="one of dpo, ipo, slic"):
        on_pairs(moved_learner().evaluate, encoded(), kind="kto")
    with pytest.raises(ValueError, match="label_smoothing belongs to the dpo loss"):
        on_pairs(moved_learner().evaluate, encoded(), kind="ipo", label_smoothing=0.1)
    with pytest.raises(ValueError, match="no tokens"):
        on_pairs(moved_learner().forward_backward, [(answer([3], [4]), answer([3], []))])
