import json
import math

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, params

from fastrl import Engine, SamplingParams


@pytest.fixture(scope="module")
def engine():
    return build(tiny.model(), tokenizer=tiny.tokenizer())


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ("", ValueError, "empty"),
        ([], ValueError, "empty"),
        ([5] * 256, ValueError, "too long: 256 tokens"),
        pytest.param("x" * 300, ValueError, "too long: 300 tokens", id="long"),
        pytest.param("x" * 10**6, ValueError, "too long", id="huge"),
        ([5, tiny.VOCAB], ValueError, f"token id {tiny.VOCAB} is outside"),
        ([-1], ValueError, "token id -1 is outside"),
        ([2**70], ValueError, "outside the vocabulary"),
        ([1.0], TypeError, "integer"),
        ([True, False], TypeError, "integer"),
        ([[5, 6]], TypeError, "integer"),
        (None, TypeError, "not NoneType"),
        (b"bytes", TypeError, "not bytes"),
        ([{"content": "hi"}], ValueError, "message 0 must have a 'role'"),
        ([{"role": "user", "content": "hi"}, "hi"], ValueError, "message 1"),
    ],
)
def test_a_bad_prompt_is_named_and_leaves_nothing_queued(engine, prompt, error, message):
    with pytest.raises(error, match=f"prompt 1: .*{message}"):
        engine.generate([[5], prompt])
    assert len(engine.generate([[5]], params())) == 1


def test_other_bad_arguments(engine):
    for prompts in (engine.tokenizer(["hi"]), {"role": "user", "content": "hi"}, None):
        with pytest.raises(TypeError, match="prompts must be a list"):
            engine.generate(prompts)
    with pytest.raises(TypeError, match="SamplingParams, not dict"):
        engine.generate(["hi"], {"n": 2})
    with pytest.raises(ValueError, match="stop token id 999 is outside"):
        engine.submit("hi", params(stop_token_ids=[999]))


def test_text_needs_a_tokenizer_and_chat_a_template(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, device="cpu")
    assert engine.generate([[5]], params())[0][0].text == ""
    with pytest.raises(ValueError, match="no tokenizer"):
        engine.generate(["hi"])
    with pytest.raises(ValueError, match="stop strings need a tokenizer"):
        engine.generate([[5]], params(stop="x"))
    engine.tokenizer = tiny.tokenizer()
    for template, message in ((None, "no chat template"), ("{{ raise_exception('no') }}", "rejects .*: no")):
        engine.tokenizer.chat_template = template
        with pytest.raises(ValueError, match=message):
            engine.generate([[{"role": "user", "content": "hi"}]])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "n": [0, 1.5, None],
        "max_tokens": [0, "3"],
        "temperature": [-1, math.nan, math.inf, None],
        "top_k": [-2, 0.5],
        "top_p": [1.5],
        "min_p": [-0.1],
        "seed": [0.5],
        "stop": ["", [3], 3],
        "stop_token_ids": ["x", [0.5]],
        "allowed_token_ids": [[], [0.5]],
        "top_logprobs": [-1, 0.5, 10**6],
    }.items(),
)
def test_bad_sampling_params(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("dtype", "float8"), ("device", "tpu"), ("max_batch", 0), ("cache_bytes", 100)]
)
def test_bad_engine_options(name, value):
    with pytest.raises(ValueError, match=name):
        Engine(tiny.model(), **{name: value})


def test_only_a_causal_model_makes_an_engine():
    for model in ("a/name", torch.nn.Linear(2, 2), tiny.model().model):
        with pytest.raises(TypeError, match="causal language model"):
            Engine(model)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("llama", "int8"), ("gemma2", "float32")]
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_broken_weights_are_an_error_that_good_ones_cure(kind, dtype, value, name):
    model = tiny.model(kind)
    model.get_parameter(f"model.layers.0.{name}.weight").data[3, 3] = value
    engine = build(model, dtype=dtype)
    with pytest.raises(FloatingPointError, match="NaN or infinity"):
        engine.generate(tiny.prompts(20), params(n=2))
    engine.update_weights(tiny.model(kind).state_dict())
    fresh = build(tiny.model(kind), dtype=dtype)
    assert engine.generate(tiny.prompts(20), params(n=2)) == fresh.generate(tiny.prompts(20), params(n=2))


def test_a_request_with_nan_logits_is_named_and_spoils_no_other():
    model, (common,) = tiny.model(), tiny.prompts(20)
    model.model.embed_tokens.weight.data[0] = math.nan
    engine = build(model)
    good, bad = engine.submit(common, params()), engine.submit([*common, 0], params())
    with pytest.raises(FloatingPointError, match=f"request {bad} "):
        engine.step()
    engine.cancel(bad)
    assert_matches(model, [drain(engine)[good]])


def test_a_path_that_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    for name in ("missing", "file"):
        with pytest.raises(FileNotFoundError, match=f"{name}' is not a folder"):
            Engine.from_pretrained(tmp_path / name)


def pickle_only(folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


def configure(**settings):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickle_only, "safetensors"),
        (cut("model.safetensors"), "incomplete"),
        (cut("config.json"), "config.json"),
        (cut("tokenizer.json"), "the tokenizer of"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (configure(num_hidden_layers=3), "lacks 9 of its weights"),
        (configure(intermediate_size=50), r"down_proj.weight .*\[32, 48\].*\[32, 50\]"),
        (configure(model_type="unheard-of"), "unheard-of"),
    ],
)
def test_a_damaged_folder(damage, message, tmp_path):
    damage(tiny.save(tmp_path))
    with pytest.raises((OSError, ValueError), match=message) as caught:
        Engine.from_pretrained(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_an_untied_model_without_its_output_matrix_is_refused(tmp_path):
    configure(tie_word_embeddings=False)(tiny.save(tmp_path, tie_word_embeddings=True))
    with pytest.raises(ValueError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        Engine.from_pretrained(tmp_path)
