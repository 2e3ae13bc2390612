"""Adapters and multimodal checkpoints, as the models that training and sampling start from."""

import json
import shutil

import pytest
import tiny
import torch
from learner import batches
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from fastrl import Engine, Learner, SamplingParams
from fastrl.learner.losses import supervised_loss
from fastrl.models.loading import load_model

peft = pytest.importorskip("peft")

EPISODES = batches.episodes(2)
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 42}
_WIDE = {"hidden_size": 48, "moe_intermediate_size": 24}  # as transformers' grouped products need
_M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
MULTIMODAL = {
    "gemma3": (
        tiny.FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        _SIGLIP | {"image_size": 28, "patch_size": 7},
    ),
    "qwen3_5": (tiny.FAMILIES["qwen3_5_text"], _QWEN),
    "qwen3_5_moe": (tiny.FAMILIES["qwen3_5_moe_text"] | _WIDE, _QWEN),
    "qwen2_5_vl": ({"kind": "qwen2", **_M_ROPE}, _QWEN),
}


def logprobs(model):
    with torch.no_grad():
        return batches.distributions(model, EPISODES[0])[0]


def assert_computes(learner, model):
    expected = logprobs(model)
    torch.testing.assert_close(learner.logprobs(EPISODES[:1])[0], expected, atol=3e-4, rtol=0)


def assert_samples_from(engine, model):
    ((reply,),) = engine.generate(tiny.prompts(7), SamplingParams(max_tokens=4, ignore_eos=True))
    expected = tiny.logprobs(model, reply.prompt_token_ids, reply.token_ids)[range(4), reply.token_ids]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def trained(name, **options):
    learner = Learner.from_pretrained(name, device="cpu", learning_rate=1e-2, **options)
    learner.forward_backward(EPISODES, supervised_loss)
    learner.step()
    return learner


def multimodal(folder, kind):
    text, vision = MULTIMODAL[kind]
    small = tiny.model(**text)
    settings = {key: value for key, value in small.config.to_dict().items() if key != "model_type"}
    tied = small.config.tie_word_embeddings
    config = AutoConfig.for_model(kind, text_config=settings, vision_config=vision, tie_word_embeddings=tied)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(small.model.state_dict())
    whole.to(torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if "qwen3_5" in kind:
        weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 3)}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def load_whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.filterwarnings("ignore:fastrl.*fallback")
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_trains_on_text_and_is_saved_whole(tmp_path, kind):
    start = multimodal(tmp_path / "start", kind)
    before, learner = load_file(start / "model.safetensors"), trained(start)
    config = json.loads((start / "config.json").read_text())
    before = {name: tensor.clone() for name, tensor in before.items()}
    shutil.rmtree(start)
    learner.save(out := tmp_path / "out")
    assert (learner.why_not_native is None) == (kind != "qwen2_5_vl")
    assert json.loads((out / "config.json").read_text())["architectures"] == config["architectures"]
    assert (out / "preprocessor_config.json").read_text() == "{}"
    after = load_file(out / "model.safetensors")
    assert after.keys() == before.keys()
    for name, tensor in after.items():
        untouched = any(part in name for part in ("vis", "projector", "mtp"))
        assert torch.equal(tensor, before[name].float()) == untouched or ".experts." in name, name
    whole = AutoModelForImageTextToText.from_pretrained(out)
    assert_computes(learner, whole)
    assert_samples_from(learner.engine, whole)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_an_adapter_of_a_multimodal_checkpoint(tmp_path, kind):
    start = multimodal(tmp_path / "start", kind)
    learner = trained(start, lora_rank=2)
    learner.save(tmp_path / "adapter")
    assert_computes(learner, peft.PeftModel.from_pretrained(load_whole(start), tmp_path / "adapter"))
    further = trained(tmp_path / "adapter")
    further.save(tmp_path / "further")
    further.save(tmp_path / "merged", merge=True)
    assert_computes(further, peft.PeftModel.from_pretrained(load_whole(start), tmp_path / "further"))
    assert_computes(further, load_whole(tmp_path / "merged"))


def test_a_wrapper_that_is_passed_in_is_trained_in_place(tmp_path):
    whole = load_whole(multimodal(tmp_path, "gemma3"))
    before, learner = logprobs(whole), Learner(whole, device="cpu", learning_rate=1e-2)
    learner.forward_backward(EPISODES, supervised_loss)
    learner.step()
    assert learner.why_not_native is None
    assert logprobs(whole).sum() > before.sum()
    assert_computes(learner, whole)


def adapter_of(folder, settings=None, **options):
    """It has no tokenizer, as peft saves none."""
    tiny.save(folder / "base", **settings or {})
    base = AutoModelForCausalLM.from_pretrained(folder / "base", experts_implementation="eager")
    options = {"r": 2, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    adapted.save_pretrained(folder / "adapter")
    return folder / "adapter", adapted


ADAPTERS = {
    "plain": ({}, {"use_rslora": True, "lora_dropout": 0.1}),
    "experts": (
        tiny.FAMILIES["gpt_oss"],
        {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "dora": ({}, {"use_dora": True}),
}


@pytest.mark.filterwarnings("ignore:fastrl.*fallback")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_evaluated_and_continued(tmp_path, kind):
    folder, adapted = adapter_of(tmp_path, ADAPTERS[kind][0], **ADAPTERS[kind][1])
    engine = Engine.from_pretrained(folder, "float32", "cpu")
    assert engine.native
    assert engine.tokenizer is not None
    assert_samples_from(engine, adapted)

    learner = trained(folder, lora_rank=2)
    assert (learner.why_not_native is None) == (kind != "dora")
    assert all("lora_" in name for name in learner.trained_weights())
    torch.testing.assert_close(
        learner.logprobs(EPISODES[:1], reference=True)[0], logprobs(adapted), atol=1e-4, rtol=0
    )
    learner.save(tmp_path / "further")
    learner.save(tmp_path / "merged", merge=True)

    def load(name):
        return AutoModelForCausalLM.from_pretrained(tmp_path / name, experts_implementation="eager")

    further = peft.PeftModel.from_pretrained(load("base"), tmp_path / "further")
    assert logprobs(further).sum() > logprobs(adapted).sum()
    assert_computes(learner, further)
    assert_computes(learner, load("merged"))
    assert_samples_from(learner.engine, further)


def test_a_bad_adapter_is_refused_with_its_cause(tmp_path):
    folder, _ = adapter_of(tmp_path)
    with pytest.raises(ValueError, match="adapter of rank 2 and alpha 8"):
        Learner.from_pretrained(folder, lora_rank=4)
    weights = folder / "adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items() if "layers.1" not in k}, weights)
    with pytest.raises(OSError, match=r"missing adapter keys.*layers\.1"):
        load_model(folder, "auto")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(OSError, match=r"adapter of .*base"):
        Learner.from_pretrained(folder)
    tiny.save(tmp_path / "base")
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(OSError, match=r"adapter_model\.safetensors"):
        load_model(folder, "auto")
