"""The packed pass against a naive padded one through transformers, in float64."""

import copy
import functools

import pytest
import tiny
import torch
from engine.helpers import build, params
from models.episodes import episode
from torch.nn.utils.rnn import pad_sequence

from fastrl.models import hidden, layer
from fastrl.models.logprobs import packed_logprobs
from fastrl.models.packing import pack
from fastrl.ops._tree_attention import tree_attention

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


def naive(model, with_entropy=True):
    model = copy.deepcopy(model).double()
    ids = pad_sequence([torch.tensor(each.token_ids) for each in EPISODES], batch_first=True)
    table = (model(ids, use_cache=False).logits / TEMPERATURE).log_softmax(2)  # no token sees the padding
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


def packed(model, budget=1000, with_entropy=True, autocast=False):
    results = torch.zeros(UPSTREAM.shape, dtype=torch.float64)
    for batch in pack(EPISODES, budget, model.device):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            outputs = torch.stack(packed_logprobs(model, batch, TEMPERATURE, with_entropy)).cpu()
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
def test_native_cpu_layer(variant, cpu_level, monkeypatch):
    monkeypatch.delattr(hidden, "portable_layer")
    assert_same(packed(tiny.model(**tiny.VARIANTS[variant])), naive_variant(variant))


@pytest.mark.filterwarnings("ignore:fastrl.*float64")
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_portable_layer_in_float64(variant):
    model = tiny.model(**tiny.VARIANTS[variant]).double()
    assert_same(packed(model), naive_variant(variant), 5e-6)  # transformers norms in float32


@pytest.mark.parametrize("target", ["reference", "triton"], indirect=True)
def test_portable_layer_with_each_attention(target, monkeypatch):
    monkeypatch.setattr(hidden, "cpu_layer", layer.portable_layer)
    monkeypatch.setattr(layer, "tree_attention", functools.partial(tree_attention, backend=target.name))
    settings = tiny.VARIANTS["qwen3-first-layer-slides"] | {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    model = tiny.model(**settings)
    expected = naive(model)
    assert_same(packed(model.to(target.device)), expected, 1e-4)


@pytest.mark.parametrize("variant", ["llama-tied", "qwen2", "qwen3", "mistral-sliding"])
def test_bfloat16_autocast(variant):
    model = tiny.model(**tiny.VARIANTS[variant])
    assert_same(packed(model, autocast=True), naive_variant(variant), 0.2)
    assert {gradient.dtype for gradient in gradients(model).values()} == {torch.float32}


@pytest.mark.parametrize("kind", tiny.FALLBACK)
def test_fallback(kind):
    model = tiny.model(kind)
    expected = naive(model)
    assert_same(packed(model, budget=80), expected, 1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_without_entropy(kind):
    model = tiny.model(kind)
    expected = naive(model, with_entropy=False)
    assert_same(packed(model, with_entropy=False), expected)


@pytest.mark.parametrize("budget", [1, 30, 45, 70, 100])
def test_any_split_into_micro_batches(budget):
    assert len(list(pack(EPISODES, budget))) > 1
    assert_same(packed(tiny.model(**tiny.VARIANTS["qwen3"]), budget), naive_variant("qwen3"))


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
