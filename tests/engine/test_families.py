"""Every family on both runners, against transformers."""

import copy

import numpy as np
import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, gpu_engine, params, record_plans

from fastrl.engine.cache import STATES
from fastrl.models import lora
from fastrl.models.working import WorkingWeights

families = pytest.mark.parametrize("family", tiny.FAMILIES)
gpu_backends = pytest.mark.parametrize("target", ["reference", "triton", "cuda"], indirect=True)


def routing_of(model, tokens):
    """[tokens, expert layers, top k] as transformers chooses them, or None."""
    chosen = []
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for module in experts]
    with torch.no_grad():
        model(torch.tensor([tokens], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).cpu().numpy() if chosen else None


def exercise(model, engine):
    """Forks that outgrow the cache, a second turn, given tokens, and new weights."""
    scheduler = engine._core.scheduler
    scheduler.sizes = scheduler.sizes._replace(pages=8)  # pages also get what states leave of a budget
    scheduler.reset()
    common, *tails = tiny.prompts(33, 1, 9, 5)
    groups = engine.generate([common + tails[0], common + tails[1], [5]], params(n=2, max_tokens=18))
    assert scheduler.preemptions > 0
    history = groups[-1][-1].prompt_token_ids + groups[-1][-1].token_ids
    groups += engine.generate([history + tails[2]], params(n=2, max_tokens=2))
    groups.append(engine.score([common], [tails[1]]))
    assert_matches(model, groups, atol=1e-4)
    for completion in (group[-1] for group in groups):
        expected = routing_of(model, completion.prompt_token_ids + completion.token_ids[:-1])
        if expected is None:
            assert completion.routing is None
        else:
            np.testing.assert_array_equal(np.sort(completion.routing), np.sort(expected))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + torch.randn_like(parameter) / 8)
    engine.update_weights(model.named_parameters())
    assert_matches(model, engine.generate([common], params(max_tokens=2)), atol=1e-4)


@families
def test_on_a_cpu(family):
    model = tiny.model(**tiny.FAMILIES[family])
    engine = build(model, pages=8, states=12)
    assert engine.native
    exercise(model, engine)


@families
@gpu_backends
def test_on_a_gpu(family, target):
    if target.emulated:
        pytest.skip("too many steps to emulate")
    model = tiny.model(**tiny.FAMILIES[family])
    engine = gpu_engine(model, *target, pages=8, max_rows=20)
    exercise(model, engine)
    assert engine._core.runner.graphs or target.name == "reference"


@torch.no_grad()
def assert_near(model, groups, factor):
    """Within `factor` times transformers' own error in bfloat16. A median, as rounding can tip a router."""

    def chosen(model, c):
        return tiny.logprobs(model, c.prompt_token_ids, c.token_ids)[range(len(c.token_ids)), c.token_ids]

    narrow, completions = copy.deepcopy(model).bfloat16(), [c for group in groups for c in group]
    exact = torch.cat([chosen(model, c) for c in completions])
    ours = torch.tensor([logp for c in completions for logp in c.logprobs])
    # Of every token at each place, since the error of the few that were drawn would be mostly chance.
    places = [(c.prompt_token_ids, c.token_ids) for c in completions]
    theirs = torch.cat([tiny.logprobs(narrow, *ids) - tiny.logprobs(model, *ids) for ids in places])
    assert (ours - exact).abs().median() < factor * theirs.abs().median()


@families
@gpu_backends
def test_bfloat16_on_a_gpu(family, target):
    if target.emulated and (target.name == "cuda" or family not in ("gpt_oss", "qwen3_5_moe_text")):
        pytest.skip("two families reach every kernel")
    model = tiny.model(**tiny.FAMILIES[family])
    engine = gpu_engine(model, *target, torch.bfloat16)
    assert_near(
        model, engine.generate(tiny.prompts(3), params(n=2, max_tokens=2 if target.emulated else 20)), 3
    )


@families
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 0.01), ("bfloat16", 2), ("int8", 5)])
def test_each_precision_gives_the_same_bits_whatever_is_cached(family, dtype, factor):
    model, prompts, settings = (
        tiny.model(**tiny.FAMILIES[family]),
        tiny.prompts(21, 32),
        params(n=2, max_tokens=20),
    )
    roomy = build(model, dtype=dtype).generate(prompts, settings)
    assert build(model, pages=5, states=7, dtype=dtype).generate(prompts, settings) == roomy
    assert_near(model, roomy, factor)


@pytest.mark.parametrize("family", ["granitemoe", "gemma3_text", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(3, 2), (70, 40)])
def test_the_budget_for_a_rollout_runs_it_all_at_once(family, prompt_tokens, max_tokens):
    model = tiny.model(**tiny.FAMILIES[family])
    layout = build(model)._core.runner.layout
    engine = build(model, cache_bytes=layout.budget(layout.holding(3, 12, prompt_tokens, max_tokens)))
    plans = record_plans(engine)
    engine.generate(tiny.prompts(*[prompt_tokens] * 3), params(n=4, max_tokens=max_tokens))
    assert len(plans) <= max_tokens + 2
    assert sum(plan.rows for plan in plans) == 3 * prompt_tokens + 12 * (max_tokens - 1)


def test_wide_delta_nets_and_many_experts_on_each_instruction_set(cpu_level):
    sizes = {"linear_key_head_dim": 33, "linear_value_head_dim": 70, "linear_num_value_heads": 8}
    sizes |= {"linear_num_key_heads": 2, "num_experts": 37, "num_experts_per_tok": 20}
    model = tiny.model(**tiny.FAMILIES["qwen3_5_moe_text"] | sizes)
    assert_matches(model, build(model).generate(tiny.prompts(150, 140), params(max_tokens=2)), atol=1e-4)


def test_a_broken_router_is_an_error_and_not_a_choice():
    model = tiny.model(**tiny.FAMILIES["qwen3_moe"])
    model.model.layers[0].mlp.gate.weight.data[1] = torch.nan
    with pytest.raises(FloatingPointError):
        build(model).generate(tiny.prompts(3), params())


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
@gpu_backends
def test_unmerged_adapters_on_a_gpu(family, target):
    if target.emulated:
        pytest.skip("too many steps to emulate")
    model = tiny.model(**tiny.FAMILIES[family]).to(target.device)
    lora.add_adapter(model, 2, 4.0)
    for name, parameter in model.named_parameters():
        if lora.B in name:
            parameter.data.normal_(0, 0.2)
    engine = gpu_engine(model, *target, weights=WorkingWeights(model, torch.float32))
    assert_matches(model, engine.generate(tiny.prompts(9), params(n=2, max_tokens=3)), atol=1e-4)


class TestRecurrentStates:
    @pytest.fixture(autouse=True)
    def _engine(self):
        self.model = tiny.model(**tiny.FAMILIES["qwen3_5_text"])
        self.engine = build(self.model)
        self.plans = record_plans(self.engine)

    def rows(self, prompts, **settings):
        self.plans.clear()
        self.groups = self.engine.generate(prompts, params(**{"max_tokens": 1} | settings))
        assert_matches(self.model, self.groups, atol=1e-4)
        return sum(plan.rows for plan in self.plans)

    @pytest.mark.parametrize("length", [21, 28])
    def test_a_group_and_then_each_next_turn_compute_only_what_is_new(self, length):
        assert self.rows(tiny.prompts(length), n=3, max_tokens=5) == length + 3 * 4
        assert self.rows([c.prompt_token_ids + c.token_ids + [7, 8] for c in self.groups[0]]) == 3 * 3

    def test_a_prompt_resumes_before_its_end_when_it_is_repeated_or_its_end_is_rewritten(self):
        (prompt,) = tiny.prompts(50)
        assert self.rows([prompt] * 3) == 50 + 2 * (50 - 32)
        assert self.rows([prompt[:-4] + [7] * 9]) == 55 - 32

    def test_the_second_prompt_with_a_long_beginning_leaves_a_snapshot_for_the_rest(self):
        common, *tails = tiny.prompts(70, *[40] * 4)
        assert self.rows([common + tail for tail in tails]) == 2 * 110 + 2 * (110 - 64)

    def test_states_count_against_the_budget(self):
        layout = self.engine._core.runner.layout
        budget = 5 * layout.bytes[STATES] + 8 * layout.page_bytes
        self.engine = build(self.model, cache_bytes=budget)
        self.plans = record_plans(self.engine)
        self.rows(tiny.prompts(30, 30), n=9, max_tokens=2)
        assert self.engine._core.runner.cache.nbytes <= budget
        with pytest.raises(ValueError, match="one page and one recurrent state"):
            build(self.model, cache_bytes=layout.bytes[STATES])


def test_a_sample_longer_than_the_cache_fits_if_every_layer_slides():
    model = tiny.model(**tiny.VARIANTS["mistral-sliding"])
    assert_matches(model, build(model, pages=3).generate(tiny.prompts(120), params(n=2, max_tokens=40)))


def test_sliding_layers_hold_only_what_they_see_and_a_turn_resumes_from_that():
    model = tiny.model(**tiny.FAMILIES["gemma3_text"])
    engine = build(model)
    plans, request = record_plans(engine), engine.submit(tiny.prompts(100)[0], params(max_tokens=30))
    for _ in range(25):
        engine.step()
    scheduler = engine._core.scheduler
    assert (len(scheduler.pages.holders), len(scheduler.windows.pages.holders)) == (8, 2)
    (reply,) = drain(engine)[request]
    assert_matches(
        model, engine.generate([reply.prompt_token_ids + reply.token_ids + [7]], params(max_tokens=1))
    )
    assert plans[-1].rows == 2
