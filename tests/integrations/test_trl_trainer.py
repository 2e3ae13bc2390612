import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

trl = pytest.importorskip("trl", reason="trl is not installed: run tests/peers.sh")

from integrations import trl_runs  # noqa: E402
from integrations.trl_runs import both, build, scripted, train  # noqa: E402

from fastrl.integrations import trl as ours  # noqa: E402
from fastrl.integrations.trl import _scoring  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:fastrl", "ignore:You are using 'rollout_func'")

CLOSE = {"atol": 2e-5, "rtol": 1e-3}
OFF_POLICY = {"num_iterations": 2, "beta": 0.1, "temperature": 0.7}
SETTINGS = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "importance_sampling_level": "sequence", **OFF_POLICY},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "pad_to_multiple_of": None, **OFF_POLICY},
    "bnpo": {"loss_type": "bnpo", "pad_to_multiple_of": None},
    "cispo": {"loss_type": "cispo", "steps_per_generation": 4, "pad_to_multiple_of": None},
    "sapo": {"loss_type": "sapo", "gradient_accumulation_steps": 3, "steps_per_generation": 2},
    "vespo": {"loss_type": "vespo", **OFF_POLICY},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    "entropy bonus": {"entropy_coef": 0.1},
    "entropy mask": {"top_entropy_quantile": 0.55},
    "truncated": {
        "mask_truncated_completions": True,
        "per_device_train_batch_size": 1,
        "steps_per_generation": 8,
    },
    "checkpointing": {"activation_checkpointing": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def idle_trainer(folder):
    return build(ours.GRPOTrainer, folder, temperature=0.8)


def test_it_takes_the_same_arguments(same_signature):
    assert ours.GRPOConfig is trl.GRPOConfig
    for name in ("__init__", "train", "_generate_single_turn", "_prepare_inputs"):
        assert same_signature(getattr(ours.GRPOTrainer, name), getattr(trl.GRPOTrainer, name))


@pytest.mark.parametrize("name", SETTINGS)
def test_loss_and_gradients_are_trls(folder, name, kernel_calls):
    assert_close(*both(folder, **SETTINGS[name]), **CLOSE)
    assert "tree_attention_forward" in kernel_calls


@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 5})]
)
def test_other_architectures(tmp_path, kind, settings):
    assert_close(*both(tiny.save(tmp_path, kind, **settings), max_steps=1), **CLOSE)


def test_tokens_of_the_environment_are_read_but_not_trained(folder):
    def with_environment(prompts, trainer):
        rows = scripted(prompts, trainer)
        return rows | {"env_mask": [[int(token != 5) for token in ids] for ids in rows["completion_ids"]]}

    assert_close(*both(folder, with_environment, pad_to_multiple_of=None), **CLOSE)


@pytest.mark.parametrize("settings", [{"bf16": True}, {"model_init_kwargs": {"dtype": "bfloat16"}}])
def test_bfloat16(folder, settings):
    results = both(folder, max_steps=1, activation_checkpointing=True, pad_to_multiple_of=None, **settings)
    got, expected = (torch.cat([*map(torch.flatten, steps[0].values())]).float() for steps, _ in results)
    assert (got - expected).norm() < 0.05 * expected.norm()


@given(
    lengths=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=6),
    batch_size=st.sampled_from([None, 1, 2]),
    gap=st.booleans(),
)
def test_logprobs_of_any_padding(idle_trainer, lengths, batch_size, gap):
    ids = torch.randint(3, 5, (len(lengths), 7), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[4 - before <= i < 4 + after for i in range(7)] for before, after in lengths]).long()
    mask[0, 2] *= not gap
    inputs = (idle_trainer, idle_trainer.model, ids, mask, 3, batch_size, True)
    with torch.no_grad():
        results = [
            kind._get_per_token_logps_and_entropies(*inputs) for kind in (ours.GRPOTrainer, trl.GRPOTrainer)
        ]
    assert_close(*results, **CLOSE)


def test_each_prompt_is_computed_once_a_step(folder, monkeypatch):
    packed, pack = [], _scoring.pack
    monkeypatch.setattr(
        _scoring, "pack", lambda *inputs: packed.extend(batches := list(pack(*inputs))) or batches
    )
    build(ours.GRPOTrainer, folder, gradient_accumulation_steps=4, max_steps=1).train()
    assert [int((batch.positions == 0).sum()) for batch in packed] == [1, 1, 1, 1]


def test_checkpointing_keeps_less(folder):
    def saved_bytes(trainer):
        sizes, ids = [], torch.randint(3, 99, (4, 200))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), 2)
        return sum(sizes)

    trainer = build(ours.GRPOTrainer, folder)
    without = saved_bytes(trainer)
    trainer.model.activation_checkpointing_enable()
    assert saved_bytes(trainer) < without / 4


def test_it_generates_with_the_engine_in_training_and_evaluation(folder):
    trainer = build(ours.GRPOTrainer, folder, activation_checkpointing=True, per_device_eval_batch_size=4)
    trainer.model.generate = None
    train(trainer)
    assert trainer.evaluate(trainer.train_dataset)["eval_completions/max_length"] == 6


def hooked(trainer):
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)


@pytest.mark.parametrize("cause", ["peft", "Gemma2", "hooked", "dropout", "cast_lm_head"])
def test_models_that_it_cannot_run_are_left_to_trl(tmp_path, cause):
    kind = "gemma2" if cause == "Gemma2" else "llama"
    folder = tiny.save(tmp_path, kind, attention_dropout=0.1 * (cause == "dropout"))
    settings = {"cast_lm_head_to_fp32": cause == "cast_lm_head", "pad_to_multiple_of": None}

    def run(kind):
        lora = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM") if cause == "peft" else None
        trainer = build(kind, folder, peft_config=lora, **settings)
        if cause == "hooked":
            hooked(trainer)
        return train(trainer)

    with pytest.warns(RuntimeWarning, match=f"left to TRL.*{cause}") as caught:
        result = run(ours.GRPOTrainer)
    assert sum("left to TRL" in str(warning.message) for warning in caught) == 2  # one for each part
    assert_close(result, run(trl.GRPOTrainer), atol=0, rtol=0)


def test_a_repetition_penalty_leaves_only_generation_to_trl(folder, kernel_calls):
    with pytest.warns(RuntimeWarning, match="generation is left to TRL.*repetition_penalty"):
        assert_close(*both(folder, None, repetition_penalty=1.5), **CLOSE)
    assert "tree_attention_forward" in kernel_calls


def test_two_ranks_all_reduce_and_sample_apart(folder):
    paths = [Path(tiny.__file__).parent, Path(ours.__file__).parents[3]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, trl_runs.__file__, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
