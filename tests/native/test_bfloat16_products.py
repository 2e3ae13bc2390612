"""Products by bfloat16 instructions: Arm's under emulation, and models of AVX-512 BF16 and AMX."""

import itertools
import random

import pytest
import tiny
import torch
from learner import test_kept
from native.test_matmul import ADDENDS, LAYOUTS, around, check, inside_nan
from native.test_models import check_engine
from native.test_tree_attention import check_in_bfloat16
from oracles import assert_close

from fastrl.ops.backends import cpu

BF16 = torch.bfloat16


@pytest.fixture(params=["neon", "modelled-dot", "modelled-tiles", "modelled-tiles-avx512"])
def build(request, install):
    with install(request.param) as kernels:
        yield kernels


def test_the_instructions_are_used(build):
    """Unlike float32 arithmetic, they take a subnormal number for 0."""
    a, b, c = (
        torch.full((1, 1), 2.0**-130, dtype=BF16),
        torch.full((1, 1), 2.0**100, dtype=BF16),
        torch.ones(1, 1),
    )
    cpu.matmul(a, b, None, c)
    assert a.item() > c.item() == 0


def test_every_layout_and_sizes_around_tiles_and_blocks(build):
    draw, addends = random.Random(0), itertools.cycle(ADDENDS)
    sizes = [(rows, 35, 50) for rows in around(1, 8, 32, 64)] + [
        (33, 35, columns) for columns in around(16, 48, 384)
    ]
    sizes += [(33, depth, 33) for depth in around(1, 32, 512)]
    for (first, second), (rows, depth, columns) in zip(
        itertools.product(LAYOUTS.values(), repeat=2),
        itertools.cycle(draw.sample(sizes, len(sizes))),
        strict=False,
    ):
        a, b = torch.randn(rows, depth).to(BF16), torch.randn(depth, columns).to(BF16)
        check(build, first(a), second(b), next(addends), draw.randint(1, 3))


def test_a_result_does_not_depend_on_the_size_of_the_product(build):
    a, b, whole, part = torch.randn(32, 600).to(BF16), torch.randn(600, 32).to(BF16), *torch.ones(2, 32, 32)
    cpu.matmul(a, b, whole, whole)
    cpu.matmul(a[:3], b[:, :5], part[:3, :5], part[:3, :5])
    assert torch.equal(whole[:3, :5], part[:3, :5])


def test_an_engine_with_weights_of_its_own(build):
    model = tiny.model(intermediate_size=835, num_hidden_layers=1)  # several slabs, and a ragged last tile
    check_engine(model, "bfloat16", tiny.prompts(37), n=2, max_tokens=2)


def test_the_gradients_of_attention(build):
    check_in_bfloat16()


def test_a_narrow_result_is_rounded_once(any_build):
    a, b, c = (torch.randn(shape).to(BF16) for shape in ((5, 600), (600, 401), (5, 401)))
    expected, c = a.double() @ b.double() + c.double(), inside_nan(c)
    cpu.matmul(a, b, c, c)
    assert_close(c, expected)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_learner_and_the_engine_that_shares_its_weights(build, rank):
    model = tiny.model(**tiny.VARIANTS["qwen3-odd-sizes"]).to(BF16)
    options = {"kept_bytes": 100_000, "engine_options": {"cache_bytes": 200_000}}  # all go through the pipe
    learner = test_kept.make(model, dtype="bfloat16", lora_rank=rank, **options)
    test_kept.check(learner, test_kept.play(learner), 0.1)
