from types import SimpleNamespace

import pytest
import tiny
import torch
from learner import fake_pass
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

trl = pytest.importorskip("trl", reason="trl is not installed: run tests/peers.sh")

from integrations.trl_runs import PROMPTS, build, train  # noqa: E402

from fastrl.engine import Engine  # noqa: E402
from fastrl.integrations.trl import _memory, rollout_func  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:fastrl", "ignore:You are using 'rollout_func'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


def stock(folder, **settings):
    return build(trl.GRPOTrainer, folder, **{"rollout_func": rollout_func} | settings)


@torch.no_grad()
def predictions(trainer, rows):
    """For each row: transformers' log-probabilities [tokens, vocabulary], and the tokens."""
    for prompt, completion in zip(rows["prompt_ids"], rows["completion_ids"], strict=True):
        yield (
            tiny.logprobs(trainer.model, prompt, completion, trainer.temperature),
            torch.tensor(completion)[:, None],
        )


def test_it_follows_the_weights_and_the_seed(folder):
    def run(seed):
        seen = []

        def checked(prompts, trainer):
            rows = rollout_func(prompts, trainer)
            expected = [
                table.gather(1, tokens)[:, 0].tolist() for table, tokens in predictions(trainer, rows)
            ]
            assert_close(rows["logprobs"], expected, atol=1e-4, rtol=0)
            seen.append(rows["completion_ids"])
            return rows

        train(stock(folder, prompts=["same"] * 4, rollout_func=checked, temperature=0.7, seed=seed))
        return seen

    assert run(1) == run(1) != run(2)


def test_samples_differ_between_rows_calls_and_steps(folder):
    trainer = stock(folder)
    rows = [*rollout_func(["same"] * 4, trainer)["completion_ids"]]
    rows += rollout_func(["same"] * 4, trainer)["completion_ids"]
    trainer.state.global_step += 1
    later = rollout_func(["same"] * 4, trainer)["completion_ids"]
    assert len({tuple(row) for row in rows + later}) == 12

    resumed = stock(folder)
    resumed.state.global_step += 1
    assert rollout_func(["same"] * 4, resumed)["completion_ids"] == later


def test_it_finds_the_groups(folder, monkeypatch):
    sizes, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *inputs: sizes.append(inputs[2].n) or submit(*inputs))
    trainer, prompts = stock(folder, top_k=1), [PROMPTS[i] for i in (0, 0, 1, 2, 1, 0)]
    rows = rollout_func(prompts, trainer)
    assert sizes == [3, 2, 1]
    assert rows["completion_ids"] == trainer._generate_single_turn(rows["prompt_ids"], None, {}, 4)[0]


def test_chat_template_options(folder):
    trainer = stock(folder, chat_template_kwargs={"mood": "glad"})
    trainer.processing_class.chat_template = "{{ mood }}" + tiny.CHAT_TEMPLATE
    rows = rollout_func([[{"role": "user", "content": "hi"}]], trainer)
    assert (
        trainer.processing_class.decode(rows["prompt_ids"][0])
        == "glad<start>user\nhi<end>\n<start>assistant\n"
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 1e-6},
        {"min_p": 1.0},
        {"generation_kwargs": {"do_sample": False, "max_new_tokens": 3}},
        {"top_k": 1, "generation_kwargs": {"suppress_tokens": [*range(100, 250)], "min_new_tokens": 2}},
    ],
)
def test_sampling_settings_mean_what_they_do_in_trl(tmp_path, settings):
    trainer = stock(ending_often(tmp_path, 60), **settings)
    rows = rollout_func(PROMPTS, trainer)
    assert rows["completion_ids"] == trainer._generate_single_turn(rows["prompt_ids"], None, {}, 4)[0]


def ending_often(folder, tokens):
    """A model for which the first `tokens` ids all end a completion."""
    return tiny.save(folder, eos_token_id=list(range(tokens)))


def test_a_completion_stops_at_its_first_end_token(tmp_path):
    rows = rollout_func(PROMPTS * 4, stock(ending_often(tmp_path, 100)))["completion_ids"]
    assert all(min(row[:-1], default=100) >= 100 and (row[-1] < 100 or len(row) == 6) for row in rows)
    assert len(set(map(len, rows))) > 2


@pytest.mark.parametrize("ends", [30, 255])
def test_min_new_tokens_draws_from_the_other_tokens(tmp_path, ends):
    trainer = stock(ending_often(tmp_path, ends), generation_kwargs={"min_new_tokens": 6})
    rows = rollout_func(PROMPTS * 16, trainer)
    assert all(len(row) == 6 and min(row) >= ends for row in rows["completion_ids"])
    assert all(len(row) == 6 for row in rows["logprobs"])
    # Under the right distribution, a draw's log-probability averages to minus the entropy.
    tables, tokens = map(torch.cat, zip(*predictions(trainer, rows), strict=True))
    allowed = tables[:, ends:].log_softmax(1)
    gaps = allowed.gather(1, tokens - ends)[:, 0] - (allowed.exp() * allowed).sum(1)
    assert gaps.mean().abs() < 4 * gaps.std() / len(gaps) ** 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"generation_kwargs": {"forced_eos_token_id": 0}}, "forced_eos_token_id"),
        ({"max_completion_length": 256}, "context"),
        ({"use_transformers_continuous_batching": True}, "another engine"),
    ],
)
def test_what_it_cannot_honour_is_an_error(folder, settings, cause):
    with pytest.raises(ValueError, match=cause):
        rollout_func(PROMPTS, stock(folder, **settings))


def test_the_cache_leaves_room_for_the_optimiser_that_does_not_exist_yet(monkeypatch):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(fake_pass.config("Qwen2.5-7B"), dtype=torch.bfloat16)
    weights, gpu = sum(p.nbytes for p in model.parameters()), torch.device("cuda")
    monkeypatch.setattr(type(model), "device", gpu)
    monkeypatch.setattr(_memory, "free_memory", lambda _: 90 << 30)
    args = SimpleNamespace(per_device_train_batch_size=1)
    trainer = SimpleNamespace(args=args, optimizer=None, accelerator=SimpleNamespace(mixed_precision="bf16"))
    plan = _memory.plan(trainer, model, [[i] * 64 for i in range(256)], 256, torch.bfloat16)
    # Beside the weights, which the engine shares: their gradients and two moments.
    assert 256 * 56 * 1024 < plan.cache_bytes < (90 << 30) - 4 * weights
    args.per_device_train_batch_size = 64
    with pytest.warns(RuntimeWarning, match=r"per_device_train_batch_size=[12]?\d would"):
        _memory.plan(trainer, model, [[1] * 64] * 64, 256, torch.bfloat16)
