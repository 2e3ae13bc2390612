import random
from collections import Counter
from statistics import fmean

import pytest
import tiny
import torch
from torch.nn import functional

from fastrl import Learner
from fastrl.demos import menu
from fastrl.envs import make
from fastrl.methods.sea import duels
from fastrl.methods.sea.ensemble import Ensemble, features
from fastrl.models.loading import load_model
from fastrl.types import Trajectory, Turn

REWARDS = torch.tensor([[1, 0.5, 0], [0.2, 0.9, 0.1], [0.9, 0.4, 0]])


def shares(choose, rewards):
    draws = random.Random(0)
    counts = Counter(choose(rewards, draws) for _ in range(900))
    return pytest.approx({pair: count / 900 for pair, count in counts.items()}, abs=0.05)


def test_the_first_answer_is_one_heads_favourite_and_the_second_depends_on_the_mode():
    # A fourth candidate that no head likes best, but that they disagree about.
    wild = torch.cat([REWARDS, torch.tensor([[0.8], [-5], [0.1]])], 1)
    assert shares(duels.best_arm, REWARDS) == {(0, 1): 2 / 3, (1, 0): 1 / 3}
    assert shares(duels.best_arm, wild) == {(0, 3): 2 / 3, (1, 3): 1 / 3}
    assert shares(duels.explore_exploit, wild) == {(0, 1): 2 / 3, (1, 0): 1 / 3}
    assert shares(duels.imagined, wild) == {(0, 2): 2 / 3, (1, 3): 1 / 3}


def test_heads_that_agree_still_give_two_different_answers():
    assert shares(duels.explore_exploit, REWARDS[[0, 2]]) == {(0, 1): 0.5, (0, 2): 0.5}
    for choose in (duels.best_arm, duels.imagined):
        assert choose(torch.zeros(2, 2), random.Random(0)) == (0, 1)


def test_the_ensemble_descends_its_loss_as_separate_float64_heads_would():
    ensemble, labels = Ensemble(6, 3, 0.05, seed=0), 2
    pairs = torch.randn(9, 2, 6, generator=torch.Generator().manual_seed(0))
    ensemble.update(pairs, labels)  # away from the anchors
    weights = [weight.detach().double().requires_grad_() for weight in ensemble.weights]
    losses, x = [], functional.rms_norm(pairs.double(), [6])
    for a, b, c, d, e, f in zip(*weights, strict=True):
        rewards = (((x @ a + b).relu() @ c + d).relu() @ e + f)[..., 0]
        losses.append(-functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean())
    drift = torch.cat([(w - anchor).flatten() for w, anchor in zip(weights, ensemble.anchors, strict=True)])
    (sum(losses) / 3 + 0.5 * 128 / labels * drift.square().mean()).backward()
    assert ensemble.update(pairs, labels) == pytest.approx(sum(losses).item() / 3, rel=1e-4)
    for ours, exact in zip(ensemble.weights, weights, strict=True):
        torch.testing.assert_close(ours.grad.double(), exact.grad, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("count", [5, 40])
def test_features_are_whitened_with_a_ridge_and_brought_to_one_length(count):
    x = 7 + torch.randn(count + 3, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 8)
    ensemble, centred = Ensemble(8, 2, 1e-3, seed=0), (x - x[:count].mean(0)).double()
    ensemble.whiten(x[:count])
    variances, axes = torch.linalg.eigh(centred[:count].T @ centred[:count])
    expected = centred @ axes / (variances + 0.1 * variances.sum() / min(count, 8)).sqrt() @ axes.T
    torch.testing.assert_close(
        ensemble.inputs(x), functional.rms_norm(expected, [8]).float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
@torch.no_grad()
def test_features_are_the_starting_models_states_over_the_whole_answer(lora_rank):
    learner = Learner(tiny.model(), micro_batch_tokens=8, lora_rank=lora_rank, reference=True)
    start = tiny.model()
    for parameter in learner.model.parameters():
        parameter += 0.1 * parameter.requires_grad
    answers = [([9, 8, 7, 6, tiny.EOS], True), ([9, 8, tiny.EOS], True), ([9, 8, 5, 4, 3, 20], False)]
    trajectories = [Trajectory(ids, [Turn(2, len(ids), None)], [], 0, ended) for ids, ended in answers]
    for ours, (ids, ended) in zip(features(learner, trajectories), answers, strict=True):
        states = start.model(torch.tensor([ids[:-1] if ended else ids])).last_hidden_state[0, 1:]
        torch.testing.assert_close(ours, torch.cat([states.mean(0), states[-1]]), atol=1e-4, rtol=1e-4)


def test_model_labelled_pairs_train_only_the_policy_and_cost_no_query(run, lines, monkeypatch):
    seen, update, asked = [], Ensemble.update, []
    monkeypatch.setattr(Ensemble, "update", lambda *args: seen.append(args[2]) or update(*args))
    settings = {"group_size": 4, "ensemble_size": 2, "ensemble_updates": 1, "burn_in": 2, "judge_share": 0.4}
    run(
        lambda _, a, b: asked.append(a) or a < b, algorithm="sea", eval_size=0, learning_rate=1e-4, **settings
    )
    metrics, episodes = lines("run/metrics.jsonl"), lines("run/episodes.jsonl")
    imagined = [line["model_labelled"] for line in metrics]
    assert imagined[:2] == [0, 0]
    assert 2 * sum(imagined) == sum(episode["model_labelled"] for episode in episodes) > 0
    assert [line["pairs"] for line in metrics] == [4] * 4
    assert seen == [line["queries"] for line in metrics]
    assert len(asked) == len(lines("run/labels.jsonl")) == seen[-1] == 16 - sum(imagined)


def test_the_ensemble_learns_the_judges_taste_and_the_policy_moves_towards_the_winners(run, lines, model):
    def later(prompt, a, b):
        return a > b

    settings = {"group_size": 12, "ensemble_size": 2, "burn_in": 12, "judge_share": 0.1, "eval_size": 0}
    run(later, algorithm="sea", steps=15, prompts_per_step=16, max_tokens=1, learning_rate=1e-3, **settings)
    episodes, models = (
        lines("run/episodes.jsonl"),
        [load_model(name, torch.float32) for name in (model, "run/model")],
    )
    pairs = [
        sorted(pair, key=lambda e: -e["reward"]) for pair in zip(episodes[::2], episodes[1::2], strict=True)
    ]

    def gain(episode):
        *prompt, token = episode["token_ids"]
        before, after = (m(torch.tensor([prompt])).logits[0, -1].log_softmax(0)[token] for m in models)
        return (after - before).item()

    imagined = [later(None, a["completion"], b["completion"]) for a, b in pairs if a["model_labelled"]]
    assert fmean(imagined) > 0.6
    assert fmean(gain(a) - gain(b) for a, b in pairs[::4]) > 0


@pytest.mark.parametrize("verdict", [0.5, None])
def test_ties_and_skips_cost_a_query_and_teach_nothing(run, lines, verdict):
    run(lambda prompt, a, b: verdict, algorithm="sea", group_size=3, ensemble_size=2, burn_in=0, steps=2)
    assert [(m["queries"], m["trained_tokens"]) for m in lines("run/metrics.jsonl")] == [(4, 0), (8, 0)]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_offline_samples_from_the_start_and_evaluates_what_it_learnt(run, lines, literate, lora_rank):
    def sampled(out, **settings):
        settings["lora_rank"] = lora_rank
        summary = run(literate(), out, algorithm="sea", eval_every=1, loss="ipo", **settings)
        return [episode["token_ids"] for episode in lines(f"{out}/episodes.jsonl")], summary["eval_queries"]

    frozen, unchanged = sampled("frozen", sea_mode="passive", learning_rate=0)
    offline, changed = sampled("offline", sea_mode="offline")
    assert frozen == offline != sampled("passive", sea_mode="passive")[0]
    assert unchanged == 0 < changed


def test_the_guests_taste_is_for_one_dish_of_each_course():
    env = make("menu")
    for seed in range(20):
        prompt, meal = env.reset(seed)[0], env.demonstrate()
        assert all(dish in course for dish, course in zip(meal.split(), menu.COURSES, strict=True))
        assert menu.prefer(prompt, meal, meal.upper()) == 0.5
        assert menu.prefer(prompt, meal, " ".join([meal, *menu.DISHES])) == 1
        assert menu.prefer(prompt, meal + " gravel", meal) == 0
