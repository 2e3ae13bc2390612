import contextlib
from statistics import fmean

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fastrl import SamplingParams
from fastrl.algorithms import ALGORITHMS
from fastrl.rewards.scoring import Scorer
from fastrl.train import TrainConfig, setup
from fastrl.train.tasks import Task
from fastrl.types import Problem

PROBLEMS = [Problem(f"p{i}", {"answer": i}) for i in range(12)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


def low_ids(completion_ids):
    return [fmean(token < 60 for token in ids) for ids in completion_ids]


def make_loop(folder, reward=low_ids, **settings):
    small = {"max_tokens": 3, "prompts_per_step": 4, "learning_rate": 0.02, "chat_template": False}
    return setup.rl_loop(
        TrainConfig(model=folder, **small | settings), Task(PROBLEMS, [], Scorer([reward]), None)
    )


ON_REWARDS = [(name, "llama") for name, algorithm in ALGORITHMS.items() if algorithm.needs_rewards]


@pytest.mark.parametrize(("name", "kind"), [*ON_REWARDS, ("dr_grpo", "gpt2")])
def test_a_tiny_model_learns_a_toy_reward(tmp_path, name, kind):
    with pytest.warns(RuntimeWarning, match="fallback") if kind == "gpt2" else contextlib.nullcontext():
        loop = make_loop(tiny.save(tmp_path, kind), algorithm=name)
    rewards = [loop.step().metrics["reward"] for _ in range(20)]
    assert rewards[0] < 0.4
    assert fmean(rewards[-3:]) > 0.8


def test_sampler_learner_and_reference_use_one_temperature(folder):
    loop = make_loop(folder, temperature=0.5, kl_coef=0.1)
    first, second = loop.step().metrics, loop.step().metrics
    assert first["clip_fraction"] == 0
    assert first["kl"] < 1e-8
    assert second["kl"] > 1e-3
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-4


@pytest.mark.parametrize("tied", [True, False])
def test_tied_embeddings_stay_tied_in_learner_engine_and_saved_model(tmp_path, tied):
    loop = make_loop(tiny.save(tmp_path / "start", tie_word_embeddings=tied))
    loop.step()
    engine = loop.learner.engine
    loop.learner.save(tmp_path / "model")
    [[sample]] = engine.generate([[5, 6, 7]], SamplingParams(max_tokens=4, seed=0))
    for model in (loop.learner.model, AutoModelForCausalLM.from_pretrained(tmp_path / "model")):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        assert not torch.equal(model.lm_head.weight, tiny.model(tie_word_embeddings=tied).lm_head.weight)
        logp = tiny.logprobs(model, [5, 6, 7], sample.token_ids).gather(1, torch.tensor([sample.token_ids]).T)
        assert sample.logprobs == pytest.approx(logp.flatten().tolist(), abs=1e-4)


def test_each_pass_over_the_data_has_every_problem_once_in_a_new_order(folder):
    loop = make_loop(folder, group_size=2, learning_rate=0)
    episodes = [t for _ in range(6) for t in loop.step().logged]
    order = [t.info["answer"] for t in episodes[::2]]
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12))
    assert order[:12] != order[12:]
    assert len({tuple(t.token_ids) for t in episodes}) == len(episodes)


def test_dapo_replaces_flat_groups_until_the_batch_is_full(folder):
    def varies_on_odd_problems(answer):
        return [index % 2 * (number % 2) for index, number in enumerate(answer)]

    loop = make_loop(folder, varies_on_odd_problems, algorithm="dapo", group_size=2, prompts_per_step=6)
    samples = loop.sample()
    assert sorted(t.info["answer"] for t in samples.episodes[::2]) == [1, 3, 5, 7, 9, 11]
    assert len({t.group for t in samples.episodes}) == 6
    metrics, sampled = loop.learn(samples).metrics, samples.logged
    assert (len(sampled), loop.source.order.used, metrics["flat_groups"], metrics["reward"]) == (
        24,
        12,
        0.5,
        0.25,
    )


def test_dapo_gives_up_after_four_rounds(folder):
    batch = make_loop(folder, lambda answer: answer, algorithm="dapo", group_size=2).step()
    assert (len(batch.logged), batch.metrics["flat_groups"]) == (4 * 4 * 2, 1)


def test_a_step_without_an_update_has_the_same_metrics(folder):
    idle = make_loop(folder, lambda answer: answer).step().metrics
    assert (idle["trained_tokens"], idle["loss"]) == (0, 0)
    assert {*idle} ^ {*make_loop(folder).step().metrics} == {"rewards/<lambda>", "rewards/low_ids"}


def test_filtered_sampling_warns(folder):
    with pytest.warns(RuntimeWarning, match="top_k and top_p"):
        make_loop(folder, top_p=0.9)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])  # in float32 it has no weights of its own
def test_gradients_in_the_engines_memory_change_nothing(folder, dtype):
    lending, apart = (make_loop(folder, dtype=dtype, epochs=2, micro_batch_tokens=16) for _ in range(2))
    suspend = apart.learner.engine.suspend
    apart.learner.engine.suspend = lambda resume: suspend(resume)[:0]
    lent = {block.untyped_storage().data_ptr() for block in lending.learner.engine._core.suspend()}
    used = set()
    lending.learner.optimizer.register_step_pre_hook(
        lambda *_: used.update(
            p.grad.untyped_storage().data_ptr() for p in lending.learner.model.parameters()
        )
    )
    for _ in range(3):
        assert lending.step().logged == apart.step().logged
    assert used & lent
    torch.testing.assert_close(lending.learner.state_dict(), apart.learner.state_dict())


def test_the_engine_has_its_weights_back_after_a_failed_update(folder, monkeypatch):
    loop = make_loop(folder, dtype="int8")
    samples, before = loop.sample(), loop.sample()
    monkeypatch.setattr(loop.learner, "step", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.learn(samples)
    assert loop.sample().logged == before.logged


def test_an_update_without_names_or_tensors_is_refused(folder):
    loop = make_loop(folder, dtype="int8")
    engine, model = loop.learner.engine, loop.learner.model
    weights = model.named_parameters()
    engine.update_weights(weights)
    with pytest.raises(ValueError, match="no weights were given"):
        engine.update_weights(weights)
    for wrong in (model, model.parameters()):
        with pytest.raises(TypeError, match="named_parameters"):
            engine.update_weights(wrong)
    assert engine.version == 1
