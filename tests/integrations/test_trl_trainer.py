import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import chat_families
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

trl = pytest.importorskip("trl", reason="trl is not installed: run tests/peers.sh")

import peft  # noqa: E402
from integrations import trl_runs  # noqa: E402
from integrations.trl_runs import PROMPTS, both, build, lora, replayed, scripted, train  # noqa: E402

from fastrl.integrations import trl as ours  # noqa: E402
from fastrl.integrations.trl import _memory, _rollout, _scoring  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:fastrl", "ignore:You are using 'rollout_func'")

CLOSE = {"atol": 2e-5, "rtol": 1e-3}
OFF_POLICY = {"num_iterations": 2, "beta": 0.1, "temperature": 0.7}
SETTINGS = {
    "dapo": {"pad_to_multiple_of": 16},
    "grpo": {"loss_type": "grpo", "importance_sampling_level": "sequence", **OFF_POLICY},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", **OFF_POLICY},
    "bnpo": {"loss_type": "bnpo"},
    "cispo": {"loss_type": "cispo", "steps_per_generation": 4},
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
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def idle_trainer(folder):
    return build(ours.GRPOTrainer, folder, temperature=0.8)


def test_it_takes_the_same_arguments(same_signature):
    assert ours.GRPOConfig is trl.GRPOConfig
    for name in ("__init__", "train", "_prepare_inputs"):
        assert same_signature(getattr(ours.GRPOTrainer, name), getattr(trl.GRPOTrainer, name))


@pytest.mark.parametrize("name", SETTINGS)
def test_loss_and_gradients_are_trls(folder, name, kernel_calls):
    assert_close(*both(folder, **SETTINGS[name]), **CLOSE)
    assert "tree_attention_forward" in kernel_calls


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral-sliding", *tiny.FAMILIES])
def test_every_family(tmp_path, name):
    settings = (tiny.VARIANTS | tiny.FAMILIES)[name]
    eager = {"model_init_kwargs": {"experts_implementation": "eager"}}  # the others refuse odd sizes
    balancing = {"router_aux_loss_coef": 0.5} if "num_experts_per_tok" in settings else {}
    results = replayed(tiny.save(tmp_path, **settings), max_steps=1, **eager, **balancing)
    assert_close(*results[:2], **CLOSE)


ADAPTERS = {
    "all layers": {},
    "uneven": {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 3}},
    "whole modules too": {"modules_to_save": ["lm_head", "norm"]},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_lora_against_the_adapter_switched_off(folder, name):
    settings = {"peft_config": lora(**ADAPTERS[name]), "activation_checkpointing": True, **OFF_POLICY}
    *results, trainer = replayed(folder, max_steps=3, **settings)
    assert_close(*results, **CLOSE)
    assert trainer.state.log_history[0]["kl"] > 1e-3


def test_a_trained_adapter_is_its_own_reference(folder):
    def model():
        torch.manual_seed(0)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora())

    *results, trainer = replayed(folder, model=model, beta=0.1)
    assert_close(*results, **CLOSE)
    assert trainer.state.log_history[0]["kl"] == 0 < trainer.state.log_history[1]["kl"]


def test_lora_dropout_leaves_only_the_policys_pass_to_trl(folder, kernel_calls):
    settings = {"peft_config": lora(lora_dropout=0.1), "beta": 0.1, "max_steps": 1}
    with pytest.warns(
        RuntimeWarning, match="probability pass is left to TRL.*disable_dropout=True"
    ) as caught:
        train(build(ours.GRPOTrainer, folder, **settings))
    assert sum("left to TRL" in str(warning.message) for warning in caught) == 1
    assert "tree_attention_forward" in kernel_calls
    assert_close(*both(folder, disable_dropout=True, **settings), **CLOSE)


def test_rloo(folder):
    assert_close(*replayed(folder, "RLOOTrainer", peft_config=lora(), **OFF_POLICY)[:2], **CLOSE)


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_config": lora(), "use_weighting": True, "ld_alpha": 0.5},
        {
            "precompute_ref_log_probs": True,
            "loss_type": ["ipo", "sft"],
            "max_length": 36,
            "learning_rate": 0.01,
        },
    ],
)
def test_dpo_with_all_that_it_logs(folder, settings):
    trainers = [build(kind, folder, **settings) for kind in (ours.DPOTrainer, trl.DPOTrainer)]
    assert_close(*map(train, trainers), **CLOSE)
    got, expected = (trainer.state.log_history[1] for trainer in trainers)
    keys = [key for key in expected if key.startswith(("logits", "logps", "entropy", "mean_token"))]
    assert len(keys) == 6
    assert [got[key] for key in keys] == pytest.approx([expected[key] for key in keys], abs=1e-3)


def caller(folder):
    """Saves a model that at each turn either calls `add` or answers, and then ends its turn."""
    tokenizer = chat_families.tokenizer("qwen3")
    pieces = ["<tool_call>", '\n{"name": "add", "arguments": {"a": 20, "b": 3}}\n', "</tool_call>", "Done."]
    tokenizer.add_tokens(pieces)
    tokenizer.eos_token = "<|im_end|>"
    start, call, close, done, end = tokenizer.convert_tokens_to_ids([*pieces, "<|im_end|>"])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    model = tiny.model("qwen3", **sizes, eos_token_id=end).requires_grad_(False)
    table, head = model.model.embed_tokens.weight, model.lm_head.weight
    steps = [(slice(None), [start, done]), ([start], [call]), ([call], [close]), ([close, done], [end])]
    for state, (tokens, following) in enumerate(steps):
        table[tokens, :4], head[:, state], model.model.norm.weight[state] = 30 * torch.eye(4)[state], 0, 1
        head[following, state] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_tools_are_called_and_their_results_read_but_not_trained(tmp_path, monkeypatch):
    calls, loads = [], []

    def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: One number.
            b: The other.
        """
        calls.append(a + b)
        return a + b

    read = _rollout._Sampler._read_weights
    monkeypatch.setattr(_rollout._Sampler, "_read_weights", lambda *inputs: loads.append(read(*inputs)))
    prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
    settings = {"tools": [add], "max_completion_length": 150, "max_steps": 1, "beta": 0.1}
    *results, trainer = replayed(caller(tmp_path), prompts=prompts, peft_config=lora(), **settings)
    assert_close(*results, **CLOSE)
    log, batches = trainer.state.log_history[0], trainer._buffered_inputs
    assert log["tools/call_frequency"] * 8 == len(calls) / 2 >= 3
    assert (log["tools/failure_frequency"], len(loads)) == (0, 1)
    read = torch.cat(
        [x["completion_ids"][(x["tool_mask"] == 0) & (x["completion_mask"] == 1)] for x in batches]
    )
    assert "<tool_response>\n23\n</tool_response>" in trainer.processing_class.decode(read)


def test_tokens_of_the_environment_are_read_but_not_trained(folder):
    def with_environment(prompts, trainer):
        rows = scripted(prompts, trainer)
        return rows | {"env_mask": [[int(token != 5) for token in ids] for ids in rows["completion_ids"]]}

    assert_close(*both(folder, with_environment), **CLOSE)


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_under_trls_default_precision_it_is_as_near_to_float32_as_trl(tmp_path, weights):
    def gradient(kind, dtype, bf16):
        settings = {"model_init_kwargs": {"dtype": dtype}, "bf16": bf16, "activation_checkpointing": True}
        trainer = build(kind, tmp_path, rollout_func=scripted, peft_config=lora(), max_steps=1, **settings)
        generator = torch.Generator().manual_seed(0)
        for p in trainer.model.parameters():
            if p.requires_grad:
                p.data.normal_(0, 0.1, generator=generator)
        return torch.cat([*map(torch.flatten, train(trainer)[0][0].values())])

    tiny.model().bfloat16().save_pretrained(tiny.save(tmp_path))
    exact = gradient(trl.GRPOTrainer, "float32", False)
    error, theirs = (
        (gradient(kind, weights, True) - exact).norm() for kind in (ours.GRPOTrainer, trl.GRPOTrainer)
    )
    assert error < 1.5 * theirs < 0.2 * exact.norm()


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
    with torch.no_grad(), warnings.catch_warnings(action="ignore" if gap else None):
        vars(idle_trainer).pop("_left_to_trl", None)
        results = [
            kind._get_per_token_logps_and_entropies(*inputs) for kind in (ours.GRPOTrainer, trl.GRPOTrainer)
        ]
    assert_close(*results, **CLOSE)


def test_each_prompt_is_computed_once_a_step(folder, monkeypatch):
    packed, run = [], _scoring.PackedPass
    monkeypatch.setattr(_scoring, "PackedPass", lambda *a, **k: packed.append(a[1]) or run(*a, **k))
    build(ours.GRPOTrainer, folder, gradient_accumulation_steps=4, max_steps=1).train()
    assert [int((batch.positions == 0).sum()) for batch in packed] == [1, 1, 1, 1]


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "peft"])
def test_the_policys_pass_starts_from_the_engines_until_the_weights_change(folder, monkeypatch, adapter):
    recalls, run = [], _scoring.PackedPass
    monkeypatch.setattr(_scoring, "PackedPass", lambda *a, **k: recalls.append(k["recall"]) or run(*a, **k))
    # torch records no step of a fused optimiser.
    fused = {"optim": "adamw_torch_fused", "adam_epsilon": 1.0, "generation_kwargs": {"top_k": 20}}
    settings = {"peft_config": adapter, "gradient_accumulation_steps": 1, "max_steps": 3}
    assert_close(*replayed(folder, **settings, **fused, **OFF_POLICY)[:2], **CLOSE)
    # The old policy, the reference, and the first update; then the second; then the next rollout's.
    assert [bool(recall and recall.whole) for recall in recalls] == [1, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pass_and_a_rollout_notice_whatever_has_happened_to_the_model(folder, dtype):
    @torch.no_grad()
    def check(*more):
        prompt, tokens = rows["prompt_ids"][0], rows["completion_ids"][0]
        exact = copy.deepcopy(trainer.model).float()
        expected = tiny.logprobs(exact, prompt, tokens, 1.0)[range(len(tokens)), tokens]
        ids = torch.tensor([prompt + tokens])
        scored = trainer._get_per_token_logps_and_entropies(trainer.model, ids, ids >= 0, len(tokens))[0]
        for got in (scored[0], *more):
            assert (got - expected).abs().mean() < (1e-4 if dtype == "float32" else 0.1)
        return expected

    def change_unseen():
        for p in trainer.model.parameters():
            if p.requires_grad:
                p.data.normal_(0, 0.3)

    def change_the_adapter():
        trainer.model.add_adapter("other", lora(target_modules=["v_proj"], lora_alpha=32))
        trainer.model.set_adapter("other")

    settings = {"model_init_kwargs": {"dtype": dtype}, "max_completion_length": 24}
    trainer = build(ours.GRPOTrainer, folder, peft_config=lora(), **settings)
    trainer.model.to(getattr(torch, dtype))  # the adapter too
    for change in (change_unseen, change_the_adapter, change_unseen):
        rows = ours.rollout_func(PROMPTS[:1], trainer)
        before = check(torch.tensor(rows["logprobs"][0]))
        change()
        assert (check() - before).abs().mean() > 0.3


def test_weights_that_the_engine_shares_are_saved_and_resumed(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
    whole, resumed = (build(ours.GRPOTrainer, tiny.save(tmp_path), **saving) for _ in range(2))
    whole.train()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-2")
    ours.rollout_func(PROMPTS, resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"))
    for model in (saved, resumed.model):
        assert_close(model.state_dict(), whole.model.state_dict())


def test_checkpointing_is_done_when_memory_is_short(folder, monkeypatch):
    def run(free):
        monkeypatch.setattr(_memory, "free_memory", lambda _: free)
        sizes, ids = [], torch.tensor(tiny.prompts(*[200] * 4))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            logp = trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), 2)[0]
        return sum(sizes), torch.autograd.grad(
            logp.sum(), [p for p in trainer.model.parameters() if p.requires_grad]
        )

    trainer = build(ours.GRPOTrainer, folder, peft_config=lora())
    without = run(1 << 20)
    trainer.model.activation_checkpointing_enable()
    assert run(1 << 30)[0] == without[0] > 4 * run(1 << 20)[0]
    assert_close(run(1 << 20)[1], without[1])


def test_it_generates_with_the_engine_in_training_and_evaluation(folder):
    trainer = build(ours.GRPOTrainer, folder, activation_checkpointing=True, per_device_eval_batch_size=4)
    train(trainer)
    assert trainer.evaluate(trainer.train_dataset)["eval_completions/max_length"] == 6


def hooked(trainer):
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)


@pytest.mark.parametrize("cause", ["peft", "Gemma2", "hooked", "cast_lm_head"])
def test_models_that_it_cannot_run_are_left_to_trl(tmp_path, cause):
    kind = "gemma2" if cause == "Gemma2" else "llama"
    folder = tiny.save(tmp_path, kind)
    settings = {"cast_lm_head_to_fp32": cause == "cast_lm_head", "max_steps": 1}

    def run(kind):
        trainer = build(
            kind, folder, peft_config=lora(use_dora=True) if cause == "peft" else None, **settings
        )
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


def test_rows_past_the_context_of_a_dynamic_rope_are_left_to_trl(tmp_path):
    folder = tiny.save(tmp_path, **tiny.VARIANTS["llama-dynamic-rope"], max_position_embeddings=16)
    trainer, ids = build(ours.GRPOTrainer, folder), torch.tensor(tiny.prompts(48))
    inputs = (trainer, trainer.model, ids, torch.ones_like(ids), 8)
    with pytest.warns(RuntimeWarning, match="RoPE frequencies change"):
        logp = ours.GRPOTrainer._get_per_token_logps_and_entropies(*inputs)[0]
    assert_close(logp, trl.GRPOTrainer._get_per_token_logps_and_entropies(*inputs)[0])


def test_two_ranks_all_reduce_and_sample_apart(folder):
    paths = [Path(tiny.__file__).parent, Path(ours.__file__).parents[3]]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, *sys.path])),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, trl_runs.__file__, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
