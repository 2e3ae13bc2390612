"""The weights reach the engine, the disk and peft, and come back."""

import subprocess
import sys

import pytest
import tiny
import torch
from learner import batches
from learner.batches import assert_close, episodes, gradients
from learner.test_gradients import classifier
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fastrl import Learner, SamplingParams
from fastrl.engine.building import build_core
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.native_core import NativeCore
from fastrl.learner.losses import reward_loss, supervised_loss
from fastrl.learner.reward_head import to_score
from fastrl.models.families import describe

pytestmark = pytest.mark.filterwarnings("ignore:fastrl. using the slower")
OWN_WEIGHTS = {"dtype": "bfloat16"}  # an engine of another dtype cannot share the learner's


def sample(learner):
    params = SamplingParams(n=3, max_tokens=5, seed=0, ignore_eos=True)
    return [c for group in learner.engine.generate(tiny.prompts(9, 4), params) for c in group]


def gap(learner, reference=False):
    with learner.keeping_nothing():  # or the learner would only repeat the engine
        samples = sample(learner)
    logp = learner.logprobs(samples, reference=reference)
    return (logp - torch.tensor([c.logprobs for c in samples])).abs().max().item()


def train(learner, steps=1, first=0):
    for seed in range(first, first + steps):
        learner.forward_backward(episodes(seed=seed), supervised_loss)
        learner.step()
    return learner


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_engine_follows_the_weights(kind, rank):
    learner = train(Learner(tiny.model(kind), learning_rate=1e-2, lora_rank=rank))
    assert gap(learner) < 1e-4 < 0.1 < gap(learner, reference=True)
    engine = learner.engine
    train(learner, 2)
    assert (learner.engine is engine, engine.version) == (True, 2)
    assert gap(learner) < 1e-4
    with learner.sampling_from_reference():
        assert gap(learner, reference=True) < 1e-4
    with torch.no_grad():
        learner.model.get_input_embeddings().weight.mul_(2)
    assert gap(learner) < 1e-4


@pytest.mark.parametrize(("rank", "dtype"), [(0, "float32"), (2, "bfloat16")])
def test_the_fallback_has_no_copy_of_the_weights(rank, dtype):
    learner = Learner(tiny.model("gpt2"), learning_rate=3e-2, lora_rank=rank, dtype=dtype)
    places = [[p.data_ptr() for p in one.model.parameters()] for one in (learner, learner.engine._core)]
    assert places[0] == places[1]
    assert learner.plan.sampling["engine"] == 0
    assert gap(train(learner, 2)) < 0.1 < 0.3 < gap(learner, reference=True)
    with pytest.raises(RuntimeError, match="reads its learner's weights"):
        learner.engine.update_weights(learner.model.state_dict())


@pytest.mark.parametrize("rank", [0, 2])
def test_on_a_gpu_the_engine_reads_the_working_weights_in_place(rank, monkeypatch):
    def as_on_a_gpu(model, dtype, device, max_batch, cache_bytes, working, *_):
        if working is None:
            return build_core(model, dtype, device, max_batch, cache_bytes, None)
        return NativeCore(GpuRunner(describe(model), working, 8, "reference"), 8, 1 << 17)

    monkeypatch.setattr("fastrl.engine.engine.build_core", as_on_a_gpu)
    learner = Learner(tiny.model(), learning_rate=3e-2, lora_rank=rank, dtype="bfloat16", kept_bytes=0)
    engine, before = learner.engine, sample(learner)
    assert engine._core.runner.weights is learner._policy.working
    assert gap(train(learner, 2)) < 0.1 < 0.5 < gap(learner, reference=True)
    assert engine.version == 2
    with learner.sampling_from_reference():
        assert gap(learner, reference=True) < 0.1
    assert learner.engine is engine
    assert gap(train(learner)) < 0.1
    assert sample(learner) != before


def test_completions_of_one_prompt_compute_it_once():
    learner = Learner(tiny.model())
    assert learner.forward_backward(sample(learner), supervised_loss)["trained_tokens"] <= 9 + 4 + 6 * 4


def test_sampling_before_the_step_keeps_the_gradient_that_lay_in_the_engine():
    learner, plain = Learner(tiny.model(), engine_options=OWN_WEIGHTS), Learner(tiny.model())
    before = sample(learner)
    for seed in range(2):
        for one in (learner, plain):
            one.forward_backward(episodes(seed=seed), supervised_loss)
        grads = [p.grad for p in learner.model.parameters()]
        assert seed or any(grad.untyped_storage().nbytes() > grad.nbytes for grad in grads)  # it is borrowed
        assert sample(learner) == before
        assert_close(gradients(learner.model), gradients(plain.model), 1e-5)


def test_a_gradient_that_is_held_past_the_step_is_not_overwritten():
    learner = Learner(tiny.model(), max_grad_norm=1e9, engine_options=OWN_WEIGHTS)
    learner.forward_backward(sample(learner), supervised_loss)
    held, copies = {name: p.grad for name, p in learner.model.named_parameters()}, gradients(learner.model)
    learner.step()
    train(learner)
    sample(learner)
    assert_close(held, copies, 0)


@pytest.mark.parametrize("options", [{"value_head": True}, {"lora_rank": 2, "dtype": "bfloat16"}])
def test_a_state_dict_resumes_bit_for_bit(options):
    whole, half, resumed = (Learner(tiny.model(), learning_rate=1e-2, **options) for _ in range(3))
    for learner in (whole, half, resumed):
        sample(learner)
    resumed.load_state_dict(train(half, 2).state_dict())
    assert sample(resumed) == sample(half)
    assert_close(train(resumed, 1, 2).state_dict(), train(whole, 3).state_dict(), 0)
    with pytest.raises(ValueError, match="lacks"):
        resumed.load_state_dict({})


def agrees(model, learner):
    episode = episodes()[0]
    theirs = batches.distributions(model, episode)[0].detach()
    return torch.allclose(learner.logprobs([episode])[0], theirs, atol=1e-4)


def test_what_is_saved_loads_in_transformers_and_peft(tmp_path):
    peft = pytest.importorskip("peft")
    learner = train(Learner.from_pretrained(tiny.save(tmp_path / "start"), learning_rate=1e-2, lora_rank=2))
    learner.save(tmp_path / "adapter")
    learner.save(tmp_path / "merged", merge=True)
    assert agrees(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), learner)
    assert agrees(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), learner)
    assert not agrees(tiny.model(), learner)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        learner.save(tmp_path / "adapter", merge=True)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_reward_model_with_lora_trains_its_head_in_full(kind, tmp_path):
    peft = pytest.importorskip("peft")
    classifier(kind).save_pretrained(tmp_path / "start")
    load, rows = AutoModelForSequenceClassification.from_pretrained, tiny.prompts(5, 7)
    learner, batch = (
        Learner(load(tmp_path / "start"), lora_rank=2, learning_rate=1e-2),
        [*map(to_score, rows)],
    )
    learner.forward_backward(batch, reward_loss, together=2)
    learner.step()
    assert {"score.weight", "classifier.weight"} & {*learner.trained_weights()}
    learner.save(tmp_path / "adapter")
    learner.save(tmp_path / "merged", merge=True)
    (scores,) = learner.forward(batch, lambda out: [out.scores])
    for model in (
        load(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load(tmp_path / "start"), tmp_path / "adapter"),
    ):
        assert model(input_ids=torch.tensor(rows[:1])).logits.item() == pytest.approx(
            scores[0].item(), abs=1e-5
        )


@pytest.mark.parametrize(
    "settings", [{"use_rslora": True, "rank_pattern": {"v_proj": 3}}, {"use_dora": True}]
)
def test_a_peft_model_is_trained_in_place(settings, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, **settings
    )
    model, batch = peft.get_peft_model(tiny.model(), config).eval(), episodes()
    theirs, learner = batches.exact(model), Learner(model, learning_rate=1e-2)
    start = learner.logprobs(batch)
    learner.forward_backward(batch, batches.loss, **batches.columns(batch))
    batches.plain_loss(theirs, theirs, batch, **batches.columns(batch)).backward()
    assert_close(gradients(model), gradients(theirs))
    learner.step()
    assert learner.engine.native == ("use_dora" not in settings)
    assert gap(learner) < 1e-4
    assert torch.equal(learner.logprobs(batch, reference=True), start)
    learner.save(tmp_path)
    assert agrees(model, learner)
    assert agrees(peft.PeftModel.from_pretrained(tiny.model(), tmp_path), learner)


def test_it_imports_without_the_packages_of_the_command_line():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'tomli_w', 'math_verify']))"
    subprocess.run([sys.executable, "-c", f"{hidden}; import fastrl.learner.losses"], check=True)


@pytest.mark.parametrize(
    ("options", "cause"), [({"lr": 1}, "did you mean learning_rate"), ({"lora_rank": 2.5}, "whole number")]
)
def test_a_mistaken_option_is_named(options, cause):
    with pytest.raises(TypeError, match=cause):
        Learner(tiny.model(), **options)


def test_a_loss_with_no_gradient_does_not_pass_in_silence():
    learner = Learner(tiny.model())
    (group,) = learner.engine.generate(tiny.prompts(3), SamplingParams(max_tokens=2))
    with pytest.warns(RuntimeWarning, match="no gradient"):
        learner.forward_backward(group, lambda out: out.sampler_logp.sum())
