"""The narrow weights that the products read: they follow a small step, and every copy agrees."""

import copy
import gc
import json
import weakref

import pytest
import tiny
import torch
from engine.helpers import build
from models.episodes import episode
from safetensors.torch import load_file

from fastrl.models import in_parts, lora
from fastrl.models.loading import load_as_stored, load_model, save_model
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.models.recompute import checkpoint_layers
from fastrl.models.working import WorkingWeights
from fastrl.ops.rounding import narrow

BF16 = torch.bfloat16
PROMPT, *ANSWERS = tiny.prompts(7, 30, 40, 20)
(BATCH,) = pack([episode(PROMPT, answer) for answer in ANSWERS], 1000)
WIDE = {"hidden_size": 192, "intermediate_size": 384, "head_dim": 48}


def logp(model, autocast=True, **options):
    with torch.autocast("cpu", BF16, enabled=autocast):
        return packed_logprobs(model, BATCH, **options)[0]


def with_adapter(model, targets=()):
    lora.add_adapter(model, 3, 5.0, targets)
    with torch.no_grad():
        for layer in lora.adapted(model).values():
            layer.lora_B.normal_(0, 0.1)
    return model


def on_the_grid(kind, **settings):
    model = tiny.model(kind, **settings)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def small_step(model):
    """Up the gradient, by a quarter of each matrix entry's spacing or less: rounding to nearest erases it."""
    logp(model, autocast=False).sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter += parameter.grad.sign() * parameter.abs() * 2.0**-10
    model.zero_grad()


@pytest.mark.parametrize(
    ("kind", "settings", "kept"),
    [("qwen3", WIDE, True), ("llama", WIDE, False), ("gpt2", {"n_embd": 192}, False)],
)
def test_a_step_below_the_spacing_reaches_the_products(kind, settings, kept):
    model = on_the_grid(kind, **settings)
    if kept:
        WorkingWeights(model, BF16)
    exact = copy.deepcopy(model)
    before = logp(model).sum(), logp(exact, autocast=False).sum()
    small_step(exact)
    model.load_state_dict(exact.state_dict())
    arrived = (logp(model).sum() - before[0]) / (logp(exact, autocast=False).sum() - before[1])
    assert arrived.item() == pytest.approx(1, abs=0.15)


def test_a_young_adapter_reaches_the_result():
    model = on_the_grid("qwen2", **WIDE)
    lora.add_adapter(model, 8, 16.0)
    before = logp(model).sum(), logp(model, autocast=False).sum()
    with lora.switched_off(model):
        assert logp(model).sum() == before[0]
    before[1].backward()
    with torch.no_grad():
        for layer in lora.adapted(model).values():
            layer.lora_B += 1e-4 * layer.lora_B.grad.sign()
    arrived = (logp(model).sum() - before[0]) / (logp(model, autocast=False).sum() - before[1])
    assert arrived.item() == pytest.approx(1, abs=0.15)


def test_a_step_below_the_spacing_reaches_an_int8_engine():
    """Pretrained weights do not lie on int8's grid, so rounding to nearest is right on average."""
    model = on_the_grid("llama", **WIDE)
    start = copy.deepcopy(model)
    small_step(model)
    stacks = [build(m, dtype="int8")._core.runner.weights.places[0, "down"].read() for m in (start, model)]
    step = model.model.layers[0].mlp.down_proj.weight - start.model.layers[0].mlp.down_proj.weight
    assert (((stacks[1] - stacks[0]) * step).sum() / step.square().sum()).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("adapt", [False, True])
@pytest.mark.parametrize("variant", ["llama-biases", "qwen3"])
def test_kept_weights_and_those_made_on_the_way_give_the_same_bits(variant, adapt):
    results = []
    for kept in (False, True):
        torch.manual_seed(0)
        model = tiny.model(**tiny.VARIANTS[variant])
        model = with_adapter(model, ["q_proj", "v_proj", "down_proj"]) if adapt else model
        if kept:
            WorkingWeights(model, BF16)
            checkpoint_layers(model)
        (result := logp(model, into_grad=True)).sum().backward()
        results.append([result, *(p.grad for p in model.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_refresh_follows_a_fused_optimiser_in_place():
    model = tiny.model("qwen2")
    working = WorkingWeights(model, BF16)
    qkv, attention = working.layers[1].qkv, model.model.layers[1].self_attn
    logp(model).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()
    working.refresh()
    assert torch.equal(
        qkv.weight[32:48], narrow(attention.k_proj.weight, "model.layers.1.self_attn.k_proj.weight")
    )
    assert torch.equal(logp(model), logp(copy.deepcopy(model)))


def test_a_frozen_base_is_stored_once_and_its_adapter_is_offered_fused(tmp_path):
    model = with_adapter(load_model(tiny.save(tmp_path / "base"), BF16), ["q_proj", "v_proj"])
    before = copy.deepcopy(model)
    working = WorkingWeights(model, BF16)
    with lora.switched_off(model):
        working.refresh()
    matrices = [
        getattr(layer, key).weight for layer in working.layers for key in ("qkv", "output", "gate_up", "down")
    ]
    frozen = [p for p in model.parameters() if p.dim() > 1 and not p.requires_grad]
    places = [
        {x.untyped_storage().data_ptr() for x in xs}
        for xs in ([*matrices, working.embedding, working.head], frozen)
    ]
    assert places[0] == places[1]
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}

    qkv, attention, x = working.layers[0].qkv, before.float().model.layers[0].self_attn, torch.randn(5, 32)
    expected = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], 1)
    torch.testing.assert_close(
        x @ (qkv.weight.float() + qkv.b.float() @ qkv.a.float()).T, expected, atol=0.01, rtol=0
    )
    save_model(model, tiny.tokenizer(), tmp_path / "merged")
    merged = load_model(tmp_path / "merged", "auto")
    assert merged.dtype == BF16
    torch.testing.assert_close(logp(merged), logp(model), atol=0.15, rtol=0)


@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, {"kind": "gpt2"}])
def test_saving_and_loading_in_bfloat16_round_alike(tmp_path, settings):
    model = tiny.model(**settings)
    save_model(model, tiny.tokenizer(), tmp_path / "wide")
    save_model(model, tiny.tokenizer(), tmp_path / "narrow", BF16)
    expected = {name: narrow(p, name) for name, p in model.named_parameters()}
    assert json.loads((tmp_path / "narrow/config.json").read_text())["dtype"] == "bfloat16"
    torch.testing.assert_close(load_file(tmp_path / "narrow/model.safetensors"), expected, rtol=0, atol=0)
    torch.testing.assert_close(
        dict(load_model(tmp_path / "wide", BF16).named_parameters()), expected, rtol=0, atol=0
    )
    assert model.dtype == torch.float32


def test_a_large_model_is_merged_and_saved_a_part_at_a_time(tmp_path, monkeypatch):
    model = with_adapter(tiny.model(tie_word_embeddings=True).bfloat16())
    save_model(model, None, tmp_path, torch.float32)
    expected = {name: p.clone() for name, p in load_model(tmp_path, "auto").named_parameters()}
    monkeypatch.setattr(in_parts, "MOST_AT_ONCE", 0)
    monkeypatch.setattr(in_parts, "PART", 1)
    save_model(model, None, tmp_path, torch.float32)
    assert len([*tmp_path.glob("*.safetensors")]) == 1 + len(model.model.layers)
    torch.testing.assert_close(
        dict(load_model(tmp_path, "auto").named_parameters()), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("stored", [BF16, torch.float32])
def test_the_stored_precision_is_that_of_the_files_whatever_the_config_says(tmp_path, stored):
    model = tiny.model().to(stored)
    save_model(model, None, tmp_path)
    model.config.dtype = BF16
    model.config.save_pretrained(tmp_path)
    torch.testing.assert_close(load_as_stored(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_files_are_those_that_were_loaded_though_the_hub_has_moved_on(tmp_path, monkeypatch):
    save_model(tiny.model().to(BF16), None, tmp_path / "loaded")

    def cached_file(name, file, local_files_only=False):
        return tmp_path / ("loaded" if local_files_only else "newer") / file

    monkeypatch.setattr("transformers.utils.cached_file", cached_file)
    assert load_as_stored(tmp_path / "loaded").dtype == BF16


def test_an_adapter_added_later_is_not_ignored():
    model = tiny.model()
    WorkingWeights(model, BF16)
    with pytest.raises(RuntimeError, match="gained or lost an adapter"):
        logp(with_adapter(model))


def test_they_go_with_their_model():
    model = tiny.model()
    working = weakref.ref(WorkingWeights(model, BF16))
    assert working()
    del model
    gc.collect()
    assert working() is None
