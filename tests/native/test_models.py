"""The engine and the training pass on NEON and under the sanitizers, against transformers."""

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, params
from models.test_packed_logprobs import assert_same, naive_variant, packed

from fastrl.ops.self_check import disagreement

VARIANTS = ["llama-odd-sizes", "qwen3-odd-sizes", "qwen2-later-layers-slide"]
TOLERANCES = {"float32": 2e-5, "bfloat16": 0.1, "int8": 0.25}


def check_engine(model, dtype, prompts, pages=24, **settings):
    engine = build(model, pages, states=8, dtype=dtype)  # the whole cache goes through the pipe at each step
    assert_matches(model, engine.generate(prompts, params(**settings)), atol=TOLERANCES[dtype])


def check_training(variant):
    assert_same(packed(tiny.model(**tiny.VARIANTS[variant])), naive_variant(variant))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_engine(other_build, variant, dtype):
    check_engine(tiny.model(**tiny.VARIANTS[variant]), dtype, tiny.prompts(1, 16, 45), n=3, max_tokens=5)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_engine_with_several_slabs_of_depth_and_blocks_of_rows(other_build, dtype):
    model = tiny.model(intermediate_size=835, num_hidden_layers=1)
    check_engine(model, dtype, tiny.prompts(131), n=2, max_tokens=2)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_moe_text"])
def test_engine_with_every_kind_of_block(other_build, family):
    check_engine(tiny.model(**tiny.FAMILIES[family]), "float32", tiny.prompts(1, 45), n=2, max_tokens=2)


def test_engine_step_that_draws_nothing(other_build):
    model = tiny.model(max_position_embeddings=2048, num_hidden_layers=1, kind="mistral", sliding_window=20)
    check_engine(model, "float32", tiny.prompts(1030), pages=66, max_tokens=1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_training(other_build, variant):
    check_training(variant)


def test_every_kernel_is_reached(other_build):
    for op in ("logprobs", "gae", "ppo_loss", "value_loss", "sample", "narrow", "experts", "delta_net"):
        assert disagreement(op, "cpu", torch.device("cpu"), torch.float32) is None
    check_engine(tiny.model(), "int8", tiny.prompts(3), max_tokens=1)
    check_training(VARIANTS[0])
    assert other_build.called == set(other_build.names)
