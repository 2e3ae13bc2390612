import math

import pytest
import tiny
import torch
from engine.helpers import build, params

from fastrl.ops.backends import cpu

PROMPTS = tiny.prompts(1, 7, 19, 33)


def generate(engine):
    return [c for group in engine.generate(PROMPTS, params(n=2, max_tokens=6)) for c in group]


@torch.no_grad()
def errors(model, completions):
    exact = [
        tiny.logprobs(model, c.prompt_token_ids, c.token_ids)[range(len(c.token_ids)), c.token_ids]
        for c in completions
    ]
    return (torch.tensor([c.logprobs for c in completions]) - torch.stack(exact)).abs()


@pytest.mark.parametrize("width", [1, 3, 4, 63, 64, 65, 769])
def test_a_weight_is_rounded_to_the_nearest_step_of_its_row(any_build, width):
    matrix = torch.randn(5, width) * torch.tensor([[1], [1e-20], [1e37], [0], [1]])
    words, scales = torch.empty(5, width, dtype=torch.int8), torch.empty(5)
    cpu.quantize_weight(matrix, words, scales)
    assert words.abs().amax(1).tolist() == [127, 127, 127, 0, 127]
    assert (words - matrix.double() / scales[:, None]).abs().max() <= 0.5001


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_with_a_number_that_is_not_finite_gets_a_nan_scale(any_build, poison):
    matrix, scales = torch.randn(38, 37), torch.empty(38)
    matrix.fill_diagonal_(poison)
    cpu.quantize_weight(matrix, torch.empty(38, 37, dtype=torch.int8), scales)
    assert scales.isnan().tolist() == [True] * 37 + [False]


@pytest.mark.parametrize(("hidden", "intermediate"), [(32, 48), (36, 7), (68, 63), (132, 65), (64, 770)])
def test_logprobs_are_close_to_float32(cpu_level, hidden, intermediate):
    model = tiny.model(hidden_size=hidden, intermediate_size=intermediate, head_dim=10, vocab_size=271)
    gaps = errors(model, generate(build(model, dtype="int8")))
    assert 1e-4 < gaps.mean() < 0.06
    assert gaps.max() < 0.2


def test_levels_agree():
    """Nearly always to rounding: the last bit of an activation can tip it to another integer."""
    model, results = tiny.model(**tiny.VARIANTS["qwen3-odd-sizes"]), []
    for level in cpu.instruction_sets():
        with cpu.using(level):
            results.append(torch.tensor([c.logprobs for c in generate(build(model, dtype="int8"))]))
    if len(results) == 1:
        pytest.skip("this CPU has one level")
    for result in results[1:]:
        assert (result - results[0]).abs().median() < 1e-5


def test_vnni_gives_the_bits_that_the_path_without_it_gives(install):
    model, results = tiny.model(intermediate_size=835), []
    for name in ("sanitized-avx512", "sanitized-avx512-plain"):
        with install(name):
            results.append(generate(build(model, 24, dtype="int8")))
    assert results[0] == results[1]


def test_updating_part_of_a_fused_matrix_keeps_the_rest(cpu_level):
    model, other = (tiny.model(**tiny.VARIANTS["llama-odd-sizes"], seed=seed) for seed in (0, 1))
    engine = build(model, dtype="int8")
    changed = {name: x for name, x in other.state_dict().items() if "k_proj" in name or "up_proj" in name}
    for _ in range(20):  # the rest is read back and rounded again each time, and must not drift
        engine.update_weights(changed)
    model.load_state_dict(changed, strict=False)
    updated, fresh = generate(engine), generate(build(model, dtype="int8"))
    assert [c.token_ids for c in updated] == [c.token_ids for c in fresh]
    torch.testing.assert_close([c.logprobs for c in updated], [c.logprobs for c in fresh], atol=1e-5, rtol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_broken_number_in_any_weight_is_reported(cpu_level, poison):
    model = tiny.model("qwen2", num_hidden_layers=1)
    engine = build(model, dtype="int8")
    for name, weight in model.state_dict().items():
        broken = weight.clone()
        broken[PROMPTS[0][0] if "embed" in name else -1].view(-1)[-1] = poison
        engine.update_weights({name: broken})
        with pytest.raises(FloatingPointError, match="NaN"):
            generate(engine)
        engine.update_weights({name: weight})
    assert errors(model, generate(engine)).max() < 0.2
