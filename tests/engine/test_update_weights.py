import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, params

from fastrl import Engine
from fastrl.models.loading import load_model, save_model

PROMPTS = tiny.prompts(48, 5)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("kind", [*tiny.NATIVE, "gpt2"])
def test_the_prefix_cache_does_not_outlive_the_weights(kind):
    engine, new, greedy = build(tiny.model(kind)), tiny.model(kind, seed=1), params(temperature=0)
    before = engine.generate(PROMPTS, greedy)
    engine.update_weights(new.named_parameters())
    assert engine.version == 1
    assert engine.generate(PROMPTS, greedy) == build(new).generate(PROMPTS, greedy) != before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_one_weight_at_a_time(dtype, cpu_level):
    model, new = (tiny.model(seed=seed, **tiny.VARIANTS["qwen3-odd-sizes"]) for seed in (0, 1))
    engine = build(model, dtype=dtype)
    settings, previous = params(max_tokens=2), None
    for name, tensor in new.state_dict().items():
        engine.update_weights({name: tensor})
        model.load_state_dict({name: tensor}, strict=False)
        if "layers.0" in name:  # like the other layer's
            continue
        expected = build(model, dtype=dtype).generate(PROMPTS[1:], settings)
        assert engine.generate(PROMPTS[1:], settings) == expected != previous, name
        previous = expected


def test_updates_may_have_any_strides_and_floating_type():
    engine, new = build(tiny.model()), tiny.model(seed=1)
    engine.update_weights({name: x.double().t().contiguous().t() for name, x in new.named_parameters()})
    assert_matches(new, engine.generate(PROMPTS, params()))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_engine_keeps_its_own_copy(kind):
    model = tiny.model(kind)
    engine = build(model)
    engine.update_weights(model.state_dict())
    model.load_state_dict(tiny.model(kind, seed=1).state_dict())
    assert_matches(tiny.model(kind), engine.generate(PROMPTS, params()))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_running_samples_keep_their_tokens_and_go_on_with_the_new_weights(kind):
    old, new = tiny.model(kind), tiny.model(kind, seed=1)
    engine = build(old)
    request = engine.submit(PROMPTS[0], params(n=3))
    for _ in range(3):
        engine.step()
    engine.update_weights(new.state_dict())
    for completion in drain(engine)[request]:
        tokens = completion.token_ids
        before, after = (tiny.logprobs(model, PROMPTS[0], tokens)[range(8), tokens] for model in (old, new))
        assert completion.logprobs == pytest.approx([*before[:3].tolist(), *after[3:].tolist()], abs=2e-5)


@pytest.mark.parametrize("name", [EMBEDDING, HEAD])
@pytest.mark.parametrize("tied", [True, False])
def test_either_name_updates_a_tied_matrix_and_an_untied_one_alone(name, tied):
    model = tiny.model(tie_word_embeddings=tied)
    engine = build(model)
    model.get_parameter(name).data.normal_(0, 0.2)
    engine.update_weights({name: model.get_parameter(name)})
    assert_matches(model, engine.generate(PROMPTS, params()))


@pytest.mark.parametrize("tied", [True, False])
def test_tied_embeddings_stay_tied_through_a_step_an_update_and_a_reload(tied, tmp_path):
    model = load_model(tiny.save(tmp_path / "start", tie_word_embeddings=tied), torch.float32)
    engine, ids = build(model), torch.tensor(PROMPTS[:1])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    engine.update_weights(model.named_parameters())
    save_model(model, tiny.tokenizer(), tmp_path / "end")
    reloaded = load_model(tmp_path / "end", torch.float32)

    groups = engine.generate(PROMPTS, params())
    for each in (model, reloaded):
        assert (each.get_parameter(HEAD) is each.get_parameter(EMBEDDING)) == tied
        assert_matches(each, groups)
    again = Engine.from_pretrained(tmp_path / "end", device="cpu").generate(PROMPTS, params())
    assert [c.logprobs for (c,) in again] == [c.logprobs for (c,) in groups]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"model.nothing": torch.ones(32)}, ValueError, "no weight named 'model.nothing'"),
        ({"model.norm.weight": torch.ones(1)}, ValueError, r"model.norm.weight has shape \[1\]"),
        ({"model.norm.weight": [1.0] * 32}, TypeError, "must be a tensor"),
        ({"model.norm.weight": torch.ones(32, dtype=torch.int8)}, TypeError, "int8"),
        ({"model.norm.weight": torch.ones(32, device="meta")}, ValueError, "meta device"),
        ({HEAD: torch.ones(tiny.VOCAB, 32)}, ValueError, "tied"),
    ],
)
def test_a_bad_update_changes_nothing(kind, fault, error, message):
    model, new = (tiny.model(kind, seed, tie_word_embeddings=True) for seed in (0, 1))
    engine = build(model)
    with pytest.raises(error, match=message):
        engine.update_weights(new.state_dict() | fault)
    assert engine.version == 0
    assert_matches(model, engine.generate(PROMPTS, params()))
