import json

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, params, record_plans
from transformers import AutoModelForCausalLM

from fastrl import Engine


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logprobs_and_greedy_output(variant, cpu_level):
    model = tiny.model(**tiny.VARIANTS[variant])
    engine, prompts = build(model), tiny.prompts(1, 16, 45)
    assert engine.native
    assert_matches(model, engine.generate(prompts, params(n=2, max_tokens=20)))
    assert_matches(model, engine.generate(prompts, params(temperature=0, max_tokens=20)), greedy=True)


@pytest.mark.parametrize(("dtype", "atol"), [("bfloat16", 0.1), ("int8", 0.25)])
@pytest.mark.parametrize("variant", ["llama-odd-sizes", "qwen2", "qwen3-odd-sizes", "mistral-sliding"])
def test_low_precision(variant, dtype, atol, cpu_level):
    model = tiny.model(**tiny.VARIANTS[variant])
    engine = build(model, dtype=dtype)
    assert engine.dtype == getattr(torch, dtype)
    assert_matches(model, engine.generate(tiny.prompts(3, 37), params(n=2)), atol=atol)


def test_a_half_precision_model_keeps_exact_rope_frequencies():
    halved, exact = tiny.model().bfloat16(), tiny.model()
    exact.load_state_dict(halved.state_dict())
    assert_matches(exact, build(halved, dtype="float32").generate(tiny.prompts(200), params()))


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 7, 13, 16, 17, 33, 128, 131])
def test_batch_sizes(rows, cpu_level):
    model = tiny.model(**tiny.VARIANTS["llama-odd-sizes"])
    prompts = tiny.prompts(*[5] * rows)
    completions = [group[0] for group in build(model).generate(prompts, params(max_tokens=3))]
    ids = torch.tensor([c.prompt_token_ids + c.token_ids for c in completions])
    assert ids[:, :5].tolist() == prompts
    expected = model(ids).logits[:, 4:-1].log_softmax(2).gather(2, ids[:, 5:, None])[..., 0]
    torch.testing.assert_close(torch.tensor([c.logprobs for c in completions]), expected, atol=2e-5, rtol=0)


def test_a_prompt_longer_than_one_prefill_chunk(cpu_level):
    model = tiny.model(max_position_embeddings=4096)
    engine = build(model)
    plans = record_plans(engine)
    groups = engine.generate(tiny.prompts(7, engine._core.runner.max_rows + 50, 9), params(n=2, max_tokens=3))
    assert max(plan.rows for plan in plans) == engine._core.runner.max_rows
    assert_matches(model, groups, atol=1e-4)


def test_sampler_scores_at_the_temperature_it_draws_at_and_before_filters():
    model = tiny.model()
    groups = build(model).generate(tiny.prompts(9), params(n=4, temperature=0.5, top_k=3))
    assert_matches(model, groups, temperature=0.5, atol=4e-5)
    for completion in groups[0]:
        best = tiny.logprobs(model, completion.prompt_token_ids, completion.token_ids).topk(3).indices
        assert (best == torch.tensor(completion.token_ids)[:, None]).any(1).all()


@pytest.mark.parametrize("kind", tiny.NATIVE)
def test_sharded_folder_and_chat_prompt(kind, tmp_path):
    tiny.save(tmp_path, kind, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    engine = Engine.from_pretrained(tmp_path, device="cpu")
    groups = engine.generate([[{"role": "user", "content": "hi"}], "the end"], params())
    assert [engine.tokenizer.decode(group[0].prompt_token_ids) for group in groups] == [
        "<start>user\nhi<end>\n<start>assistant\n",
        "the end",
    ]
    assert_matches(tiny.model(kind), groups)


def test_float32_weights_are_not_rounded_to_the_type_that_the_config_names(tmp_path):
    config = tiny.save(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    engine = Engine.from_pretrained(tmp_path, "float32", "cpu")
    assert_matches(tiny.model(), engine.generate(tiny.prompts(9), params()))


@pytest.mark.parametrize("kind", tiny.FALLBACK)
def test_fallback_says_so_and_matches(kind):
    model = tiny.model(kind)
    with pytest.warns(RuntimeWarning, match=f"transformers fallback: {type(model).__name__}") as caught:
        engine = Engine(model, max_batch=4)
    assert not engine.native
    assert caught[0].filename == __file__
    # Samples leave at different times, and others take their place.
    stopping = params(n=3, max_tokens=10, stop_token_ids=range(100, 140))
    groups = engine.generate(tiny.prompts(1, 12, 12), stopping)
    assert len({len(completion.token_ids) for group in groups for completion in group}) > 2
    assert_matches(model, groups, atol=1e-4)
    assert_matches(model, engine.generate(tiny.prompts(5), params(temperature=0)), atol=1e-4, greedy=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}),
        ("roberta", {"is_decoder": True}),
        ("openai-gpt", {}),
    ],
)
def test_fallback_for_models_that_need_positions_or_count_their_own_or_have_no_cache(kind, settings):
    model = tiny.model(kind, **settings)
    assert_matches(model, build(model).generate(tiny.prompts(9), params(n=2, max_tokens=4)), atol=1e-4)


@pytest.mark.parametrize(("kind", "passes"), [("gpt2", 1), ("gemma2", 1), ("mamba", 1), ("roberta", 4)])
def test_the_fallback_pads_where_masks_work_and_computes_a_prompt_once(kind, passes):
    model, shapes = tiny.model(kind, **{"is_decoder": True} if kind == "roberta" else {}), []
    engine = build(model)
    assert engine._core.pads == (passes == 1)
    engine._core.model.register_forward_pre_hook(
        lambda _, args, options: shapes.append(options["input_ids"].shape), with_kwargs=True
    )
    assert_matches(model, engine.generate(tiny.prompts(3, 30, 11, 1), params(n=3, max_tokens=12)), atol=1e-4)
    assert len(shapes) == 12 * passes
    assert sum(rows for rows, _ in shapes[:passes]) == 4


def test_the_fallback_does_not_pad_where_that_costs_more_than_another_pass():
    engine = build(tiny.model("gpt2"))
    for prompt in tiny.prompts(200, 190, 3, 4):
        engine.submit(prompt, params(max_tokens=2))
    engine.step()
    assert [len(cohort.samples) for cohort in engine._core.cohorts] == [2, 2]


def test_a_fallback_from_a_folder_keeps_the_loaded_weights_and_makes_no_copy(tmp_path, monkeypatch):
    model = tiny.model("gpt2")
    monkeypatch.setattr("fastrl.engine.engine.load_model", lambda *_: model)
    with pytest.warns(RuntimeWarning):
        engine = Engine.from_pretrained(tmp_path, device="cpu")
    assert engine._core.model.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()


def test_the_fallback_drops_its_cache_where_longrope_changes_its_frequencies():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny.model("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    for (completion,) in build(model).generate(tiny.prompts(29, 20, 9), params(max_tokens=6)):
        ids, drawn = completion.prompt_token_ids, completion.token_ids
        expected = [
            model(torch.tensor([ids + drawn[:i]])).logits[0, -1].log_softmax(0)[drawn[i]] for i in range(6)
        ]
        assert completion.logprobs == pytest.approx([x.item() for x in expected], abs=1e-4)


@pytest.mark.parametrize("kind", tiny.FALLBACK)
def test_fallback_in_bfloat16(kind):
    model = tiny.model(kind)
    assert_matches(model, build(model, dtype="bfloat16").generate(tiny.prompts(9), params()), atol=0.2)
    assert model.dtype == torch.float32


def with_biased_head():
    model = tiny.model()
    model.lm_head = torch.nn.Linear(32, tiny.VOCAB)
    return model


def with_wrapped_layer():
    model = tiny.model()
    mlp = model.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny.model(hidden_act="gelu"), "gelu"),
        (with_biased_head, "bias"),
        (with_wrapped_layer, "wrapped"),
    ],
)
def test_an_altered_llama_falls_back(make, reason):
    model = make()
    with pytest.warns(RuntimeWarning, match=reason):
        engine = Engine(model)
    assert_matches(model, engine.generate(tiny.prompts(9), params()))


@pytest.mark.filterwarnings("ignore:fastrl. using the slower")
@pytest.mark.parametrize(
    ("name", "native"), [("HuggingFaceTB/SmolLM2-135M-Instruct", True), ("distilgpt2", False)]
)
def test_real_model(name, native):
    try:
        engine = Engine.from_pretrained(name, "float32", "cpu")
    except OSError as error:
        pytest.skip(str(error))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True)
    assert engine.native == native
    question = "What is the capital of France?"
    prompts = [[{"role": "user", "content": question}] if native else question]
    assert_matches(
        model, engine.generate(prompts, params(temperature=0, max_tokens=4)), atol=3e-4, greedy=True
    )
    assert_matches(model, engine.generate(prompts, params(max_tokens=4)), atol=3e-4)
