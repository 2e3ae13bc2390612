"""The plan is what a pass at real sizes holds, and running out of memory loses nothing."""

from dataclasses import replace

import pytest
import tiny
import torch
from learner import batches, fake_pass
from learner.batches import assert_close, episodes, gradients
from transformers import AutoModelForCausalLM

from fastrl import Learner, SamplingParams
from fastrl.engine.gpu_cache import gpu_layout
from fastrl.learner import Workload, plan
from fastrl.learner.footprint import Sizes
from fastrl.learner.losses import supervised_loss
from fastrl.learner.options import Options
from fastrl.learner.plan import GIB, DoesNotFit
from fastrl.models.families import describe

GPU, WORK = torch.device("cuda"), Workload(8, 8, 512, 256)


def planned(name, gib, ranks=1, **options):
    with torch.device("meta"):
        sizes = Sizes.of(AutoModelForCausalLM.from_config(fake_pass.config(name)))
    return Options(**{"workload": WORK, "dtype": "bfloat16"} | options).plan(
        sizes, GPU, int(gib * GIB), ranks
    )


@pytest.mark.parametrize(
    ("name", "gib", "options"),
    [
        ("Qwen3-0.6B", 23, {}),
        ("Qwen3-0.6B", 13.5, {"reference": True}),
        ("Qwen2.5-7B", 23, {"lora_rank": 16}),
        ("Qwen2.5-3B", 78, {}),
        ("Qwen3-30B-A3B, cut", 39, {"lora_rank": 16}),
        ("Qwen3.5-4B, cut", 39, {"lora_rank": 16}),
    ],
)
def test_the_plan_fits_and_is_within_a_tenth_of_a_pass_on_fake_tensors(name, gib, options):
    chosen = planned(name, gib, **options)
    choices = {"activation_checkpointing": chosen.activation_checkpointing}
    peak, state = fake_pass.peak(name, chosen.micro_batch_tokens, **options, **choices)
    engine = chosen.training["engine"] + chosen.training["cache"]
    assert chosen.peak - engine == pytest.approx(peak, rel=0.1)
    assert chosen.training["activations"] == pytest.approx(peak - state, rel=0.2)
    assert peak + engine < 0.95 * gib * GIB
    assert chosen.keep_cache or gib < 23


@pytest.mark.parametrize("targets", [(), ("up_proj",), ("experts", "o_proj")])
def test_the_plan_counts_the_adapters_of_experts(targets):
    model = tiny.model(**tiny.FAMILIES["qwen3_5_moe_text"])
    expected = plan.with_adapter(Sizes.of(model), 2, targets).adapter
    weights = Learner(model, lora_rank=2, lora_targets=targets).trained_weights()
    assert sum(weight.numel() for weight in weights.values()) == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_the_planned_cache_runs_a_whole_rollout_at_once(family):
    model = tiny.model(**tiny.FAMILIES[family])
    chosen = Options(workload=Workload(3, 4, 40, 20), dtype="float32").plan(Sizes.of(model), GPU, 8 * GIB)
    sizes = gpu_layout(describe(model), torch.float32).sizes(chosen.cache_bytes, 256)
    assert sizes.states >= 12 if family == "qwen3_5_text" else sizes.window_pages >= 2 * 12
    assert sizes.pages >= 3 * 3 + 12 * 2


def test_a_frozen_base_is_stored_once_in_two_bytes():
    base, adapter = 7.62e9, 40.4e6  # parameters; the adapter has a gradient, two moments and a working copy
    assert fake_pass.peak("Qwen2.5-7B", 512, lora_rank=16)[1] < 2 * base + 20 * adapter


def test_less_memory_gives_up_speed_step_by_step():
    plans = [planned("Qwen3-0.6B", gib) for gib in (80, 19, 15, 12.3)]
    assert [plan.peak for plan in plans] == sorted((plan.peak for plan in plans), reverse=True)
    assert [plan.activation_checkpointing for plan in plans] == [False, False, False, True]
    assert plans[0].micro_batch_tokens == 8192 > plans[1].micro_batch_tokens
    assert plans[0].cache_bytes < 4 * GIB  # what the rollout needs, and not what is free
    assert [plan.keep_cache for plan in plans] == [True, True, False, False]


def test_what_other_programs_hold_changes_the_rounding_only_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(plan.limits, "total_memory", lambda: 32 * GIB)
    with torch.device("meta"):
        sizes = Sizes.of(AutoModelForCausalLM.from_config(fake_pass.config("Qwen3-0.6B")))
    options = Options(workload=WORK, dtype="float32")
    idle, usual, busy = (options.plan(sizes, torch.device("cpu"), gib * GIB) for gib in (31, 28, 18))
    assert replace(idle, memory=0) == replace(usual, memory=0)
    assert 0 < busy.kept_bytes < idle.kept_bytes
    assert busy.peak < 18 * GIB


@pytest.mark.parametrize("gib", [15, 18])
def test_a_budget_for_kept_activations_costs_only_itself(monkeypatch, gib):
    monkeypatch.setattr(plan.limits, "total_memory", lambda: 32 * GIB)
    with torch.device("meta"):
        sizes = Sizes.of(AutoModelForCausalLM.from_config(fake_pass.config("Qwen3-0.6B")))
    none, some = (
        Options(workload=WORK, dtype="float32", kept_bytes=kept * GIB).plan(
            sizes, torch.device("cpu"), int((gib + 1.1 * kept) * GIB)
        )
        for kept in (0, 1)
    )
    assert some.kept_bytes == GIB
    assert some.micro_batch_tokens >= none.micro_batch_tokens
    assert some.activation_checkpointing <= none.activation_checkpointing


def test_what_cannot_fit_is_refused_with_what_would():
    with pytest.raises(DoesNotFit, match=r"--lora-rank 16.*--fsdp on (\d+) such") as refusal:
        planned("Qwen2.5-7B", 78)
    ranks = int(str(refusal.value).partition("--fsdp on ")[2].split()[0])
    assert planned("Qwen2.5-7B", 78, ranks, fsdp=True).peak < 78 * GIB
    assert planned("Qwen2.5-7B", float(str(refusal.value).split()[-5]) + 0.1).activation_checkpointing


def test_a_model_is_refused_from_its_config_before_its_weights_are_read(tmp_path, monkeypatch):
    fake_pass.config("Qwen2.5-7B").save_pretrained(tmp_path)
    monkeypatch.setattr(plan.limits, "available_memory", lambda: 8 * GIB)
    with pytest.raises(DoesNotFit, match=r"cpu has 8\.0 GiB free"):
        Learner.from_pretrained(tmp_path, device="cpu")


def short_of_memory(most):
    """Returns a loss whose backward pass fails, after the output layer's part, above so many actions."""

    def fail(_):
        raise torch.OutOfMemoryError

    def loss(out, **columns):
        if out.mask.sum() > most:
            out._forward.hidden.register_hook(fail)
        return batches.loss(out, **columns)

    return loss


def test_running_out_of_memory_in_a_later_call_changes_no_gradient():
    results = []
    for most in (25, 1000):
        learner = Learner(tiny.model(tie_word_embeddings=True))
        learner.engine.generate(tiny.prompts(3), SamplingParams(max_tokens=2))
        first, second = episodes(1, 1, size=1), episodes(4)
        learner.forward_backward(first, batches.loss, **batches.columns(first))
        with pytest.warns(RuntimeWarning, match="micro-batches of") if most == 25 else torch.enable_grad():
            metrics = learner.forward_backward(second, short_of_memory(most), **batches.columns(second))
        results.append((metrics["loss"], gradients(learner.model), learner.plan.micro_batch_tokens))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert_close(results[0][1], results[1][1], 1e-5)
    assert results[0][2] < results[1][2]


def test_an_episode_that_never_fits_fails_after_checkpointing_was_tried():
    learner, batch = Learner(tiny.model()), episodes(1)
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(torch.OutOfMemoryError):
        learner.forward_backward(batch, short_of_memory(0), **batches.columns(batch))
    assert "activation checkpointing" in str(caught[-1].message)
    assert not gradients(learner.model)


@pytest.mark.filterwarnings("ignore:fastrl. out of memory")
def test_an_earlier_loss_that_has_changed_is_not_repeated_in_silence():
    learner, batch, scale = Learner(tiny.model()), episodes(4), 1.0
    learner.forward_backward(batch, lambda out: scale * supervised_loss(out))
    scale = 2.0
    with pytest.raises(RuntimeError, match="gave another loss"):
        learner.forward_backward(batch, short_of_memory(25), **batches.columns(batch))
