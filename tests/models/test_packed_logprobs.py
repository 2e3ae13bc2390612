"""The packed pass against a naive padded one through transformers, in float64."""

import copy
import functools
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from engine.helpers import build, params
from models.episodes import episode
from torch.nn.utils.rnn import pad_sequence

from fastrl.models import hidden, logprobs
from fastrl.models.families.parts import Unsupported
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.models.pass_memory import PassMemory
from fastrl.models.recompute import checkpoint_layers
from fastrl.ops import backends

TEMPERATURE = 0.7


def make_episodes():
    first, second, a, b, c, observation = tiny.prompts(23, 3, 9, 18, 4, 5)
    first[4] = a[2] = 0  # the padding id, as a real token
    return [
        episode(first, a),
        episode(second, b, group=1),
        episode(first, a),  # a duplicate
        episode(first, a[:5]),  # a prefix of another
        episode(first, a[:3] + c, observation, b),
        episode(second, c, observation, a, observation, group=1),
        episode(first[:10], c[:1], group=2),
        episode([7], b, group=3),
    ]


EPISODES = make_episodes()
LENGTHS = torch.tensor([len(each.actions) for each in EPISODES])
UPSTREAM = torch.randn(2, len(EPISODES), int(LENGTHS.max()), generator=torch.Generator().manual_seed(0))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def naive(model, with_entropy=True, dtype=torch.float64):
    model = copy.deepcopy(model).to(dtype)
    ids = pad_sequence([torch.tensor(each.token_ids) for each in EPISODES], batch_first=True)
    logits = model(ids, use_cache=False).logits.double()  # no token sees the padding
    table = (logits / TEMPERATURE).log_softmax(2)
    results = torch.zeros(UPSTREAM.shape, dtype=torch.float64)
    for row, each in enumerate(EPISODES):
        actions = torch.tensor(each.actions)
        predicted = table[row, actions - 1]
        results[0, row, : len(actions)] = predicted[range(len(actions)), ids[row, actions]].double()
        if with_entropy:
            results[1, row, : len(actions)] = -(predicted.exp() * predicted).sum(1)
    (results * UPSTREAM).sum().backward()
    return results.detach(), gradients(model)


@functools.cache
def naive_variant(variant):
    return naive(tiny.model(**tiny.VARIANTS[variant]))


def packed(model, budget=1000, with_entropy=True, autocast=False, into_grad=False, memory=None):
    results = torch.zeros(UPSTREAM.shape, dtype=torch.float64)
    for batch in pack(EPISODES, budget, model.device, memory):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            outputs = torch.stack(packed_logprobs(model, batch, TEMPERATURE, with_entropy, into_grad)).cpu()
        where = (slice(len(outputs)), batch.members, slice(outputs.shape[2]))
        (outputs * UPSTREAM[where]).sum().backward()
        results[where] = outputs.detach().double()
    return results, gradients(model)


def assert_same(actual, expected, tolerance=3e-5):
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=0)
    assert actual[1].keys() == expected[1].keys()
    for name, wanted in expected[1].items():
        found = actual[1][name]
        if wanted is None:
            assert found is None, name
            continue
        assert found.layout == torch.strided, name
        assert (found.cpu() - wanted).abs().max() <= tolerance * wanted.abs().max().clamp(min=1), name


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_native_cpu_layer(variant, cpu_level):
    assert_same(packed(tiny.model(**tiny.VARIANTS[variant])), naive_variant(variant))


@pytest.mark.filterwarnings("ignore:fastrl.*float64")
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_fused_layer_in_float64(variant):
    model = tiny.model(**tiny.VARIANTS[variant]).double()
    assert_same(packed(model), naive_variant(variant), 5e-6)  # transformers norms in float32


@pytest.mark.parametrize("target", ["reference", "triton"], indirect=True)
def test_fused_layer_on_each_backend(target, monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *_, **__: target.name)
    settings = tiny.VARIANTS["qwen3-first-layer-slides"] | {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    model = tiny.model(**settings)
    expected = naive(model)
    assert_same(packed(model.to(target.device), into_grad=True), expected, 1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("variant", ["llama-biases", "qwen3"])
def test_micro_batches_add_straight_into_the_gradients(variant, recompute):
    model = tiny.model(**tiny.VARIANTS[variant])
    if recompute:
        checkpoint_layers(model)
    assert_same(packed(model, 45, into_grad=True), naive_variant(variant))


@pytest.mark.parametrize("variant", ["llama-tied", "qwen2", "qwen3", "mistral-sliding"])
def test_bfloat16_autocast(variant):
    model = tiny.model(**tiny.VARIANTS[variant])
    assert_same(packed(model, autocast=True), naive_variant(variant), 0.2)
    assert {gradient.dtype for gradient in gradients(model).values()} == {torch.float32}


@pytest.mark.parametrize("kind", tiny.FALLBACK)
def test_fallback(kind):
    model = tiny.model(kind)
    expected = naive(model)
    assert_same(packed(model, budget=80, memory=PassMemory.of(model, torch.float32)), expected, 1e-4)


@pytest.mark.parametrize("name", logprobs.PLAIN_HEADS)
def test_each_plain_head_gives_the_models_own_logits(name, monkeypatch):
    kind = getattr(transformers, name).config_class.model_type
    small = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    capped = {"final_logit_softcapping": 2.0} if kind == "gemma3_text" else {}
    model = tiny.model(kind, **capped | (small if kind in ("mixtral", "qwen3_moe") else {}))
    monkeypatch.setattr(hidden, "describe", Mock(side_effect=Unsupported("for this test")))
    monkeypatch.delattr(logprobs, "_through_its_own_head")
    prompt, answer = tiny.prompts(5, 4)
    (logp,) = packed_logprobs(model, *pack([episode(prompt, answer)], 100), TEMPERATURE)
    expected = tiny.logprobs(model, prompt, answer, TEMPERATURE)[range(4), answer]
    torch.testing.assert_close(logp[0].double(), expected, atol=1e-5, rtol=0)


def test_any_other_head_reads_only_the_targets():
    model, shapes = tiny.model("granite", logits_scaling=3.0), []
    expected = naive(model)
    model.lm_head.register_forward_hook(lambda _, args, logits: shapes.append(logits.shape))
    assert_same(packed(model), expected, 1e-4)
    assert shapes == [(1, len(next(pack(EPISODES, 1000)).target_rows), tiny.VOCAB)]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_without_entropy(kind):
    model = tiny.model(kind)
    expected = naive(model, with_entropy=False)
    assert_same(packed(model, with_entropy=False), expected)


@pytest.mark.parametrize("budget", [1, 30, 45, 70, 100])
def test_any_split_into_micro_batches(budget):
    assert len(list(pack(EPISODES, budget))) > 1
    assert_same(packed(tiny.model(**tiny.VARIANTS["qwen3"]), budget), naive_variant("qwen3"))


def test_a_group_past_the_budget():
    model = tiny.model(num_hidden_layers=5)
    memory, expected = PassMemory.of(model, torch.float32), naive(model)
    assert 0 < max(batch.recomputed_layers for batch in pack(EPISODES, 30, memory=memory)) < 5
    assert_same(packed(model, 30, memory=memory), expected)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "frozen", ["embed", "lm_head", "norm", "bias", "k_proj", "proj.weight", "layers.0", "layers", "weight"]
)
def test_frozen_parameters(frozen, tied):
    model = tiny.model("qwen3", attention_bias=True, tie_word_embeddings=tied)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    expected = naive(model)
    assert_same(packed(model), expected)


def test_gradients_repeat_exactly_on_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = (packed(tiny.model(tie_word_embeddings=True)) for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert_same(first, second, 0)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_the_first_importance_ratio_is_one_at_any_temperature(kind):
    model = tiny.model(kind)
    (group,) = build(model).generate(tiny.prompts(20), params(n=4, temperature=0.5))
    (batch,) = pack([episode(c.prompt_token_ids, c.token_ids) for c in group], 1000)
    sampled = torch.tensor([group[i].logprobs for i in batch.members])
    torch.testing.assert_close(packed_logprobs(model, batch, 0.5)[0], sampled, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("bad", [episode([999], [5]), episode([5], [999])])
def test_an_id_outside_the_vocabulary(kind, bad):
    with pytest.raises(ValueError, match="999, outside the vocabulary"):
        packed_logprobs(tiny.model(kind), *pack([bad], 10))
