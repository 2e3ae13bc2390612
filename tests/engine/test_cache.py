"""The cache, and the batching around it, save work and change no result."""

import gc
import weakref

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, params, record_plans
from torch.utils._python_dispatch import TorchDispatchMode


def rows(plans):
    total = sum(plan.rows for plan in plans)
    plans.clear()
    return total


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("variant", ["qwen3-odd-sizes", "mistral-sliding"])
def test_preemption_changes_no_bit(variant, dtype, cpu_level):
    model = tiny.model(**tiny.VARIANTS[variant])
    prompts, settings = tiny.prompts(21, 3, 32), params(n=4, max_tokens=30)
    roomy = build(model, dtype=dtype).generate(prompts, settings)
    for pages in (4, 9) if variant.startswith("qwen3") else (4,):  # a window frees its pages
        tight = build(model, pages, dtype=dtype)
        assert tight.generate(prompts, settings) == roomy
        assert tight._core.scheduler.preemptions > 0


def test_samples_do_not_depend_on_batching(cpu_level):
    model, prompts, settings = tiny.model(), tiny.prompts(21, 3, 40), params(n=7, top_p=0.9)
    together = build(model).generate(prompts, settings)
    assert [build(model).generate([prompt], settings)[0] for prompt in prompts] == together
    assert build(model).generate(prompts[::-1], settings)[::-1] == together
    for max_batch in (1, 3):  # fewer than n
        engine = build(model, max_batch=max_batch)
        plans = record_plans(engine)
        assert engine.generate(prompts, settings) == together
        assert max(len(plan.draws) for plan in plans) == max_batch


def test_samples_do_not_depend_on_the_thread_count(cpu_level):
    model, threads, results = tiny.model(vocab_size=5000), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(build(model).generate(tiny.prompts(40, 3), params(n=9, max_tokens=3)))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_sample_of_a_group_has_its_own_random_stream(kind):
    model = tiny.model(kind, vocab_size=100)
    prompt = tiny.prompts(5, vocab=100)

    def draw(prompts, max_batch=256, **settings):
        groups = build(model, max_batch=max_batch).generate(prompts, params(max_tokens=16, **settings))
        return [tuple(completion.token_ids) for group in groups for completion in group]

    eight = draw(prompt, n=8)
    assert len(set(eight)) == 8
    assert draw(prompt, n=8, max_batch=3) == draw(prompt * 2, n=4) == draw(prompt * 8) == eight
    assert not set(draw(prompt, n=8, seed=1)) & set(eight)


def test_without_a_seed_torchs_generator_decides():
    engine, prompts, unseeded = build(tiny.model()), tiny.prompts(5), params(seed=None)
    torch.manual_seed(3)
    first, second = engine.generate(prompts, unseeded), engine.generate(prompts, unseeded)
    torch.manual_seed(3)
    assert engine.generate(prompts, unseeded) == first != second


def test_a_group_computes_its_prompt_once():
    engine = build(tiny.model())
    plans = record_plans(engine)
    engine.generate(tiny.prompts(41), params(n=8, max_tokens=5))
    assert len(plans) == 5
    assert rows(plans) == 41 + 8 * 4


def test_prompts_share_their_leading_pages_within_a_call_and_between_calls():
    model, (common, *tails) = tiny.model(), tiny.prompts(50, 4, 6, 9)
    engine = build(model)
    plans = record_plans(engine)
    assert_matches(model, engine.generate([common + tails[0], common + tails[1]], params(max_tokens=1)))
    assert rows(plans) == 54 + (56 - 48)
    groups = engine.generate([common + tails[2]], params(max_tokens=12))
    assert rows(plans) == (59 - 48) + 11
    assert_matches(model, engine.generate([common + tails[2] + groups[0][0].token_ids], params(max_tokens=1)))
    assert rows(plans) == 1  # what was generated is cached too, but for the last token


def test_equal_pages_after_different_beginnings_are_not_shared():
    model, (first, second, rest) = tiny.model(), tiny.prompts(16, 16, 20)
    assert_matches(model, build(model).generate([first + rest, second + rest, rest + first], params()))


def test_a_step_is_one_native_call():
    engine, calls, operators = build(tiny.model()), [], set()
    engine.submit(tiny.prompts(20)[0], params(n=4))
    engine.step()
    kernels = engine._core.runner.kernels

    class Counting:
        def __getattr__(self, name):
            return lambda *args: calls.append(name) or getattr(kernels, name)(*args)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    engine._core.runner.kernels = Counting()
    with Watching():
        drain(engine)
    assert calls == ["decode"] * 7
    assert operators <= {
        "lift_fresh",
        "select",
        "slice",
        "empty",
        "empty_like",
        "copy_",
        "as_strided",
    }  # no arithmetic in torch


@pytest.mark.parametrize("variant", ["llama-odd-sizes", "mistral-sliding"])
def test_leftover_nan_in_a_page_reaches_nothing(variant, cpu_level):
    engine = build(tiny.model(**tiny.VARIANTS[variant]), pages=32)
    clean = engine.generate(tiny.prompts(5, 20), params(n=3, max_tokens=14))
    engine.update_weights({"model.norm.weight": engine._core.runner.weights.final_norm.clone()})
    engine._core.runner.cache.fill_(torch.nan)
    assert engine.generate(tiny.prompts(5, 20), params(n=3, max_tokens=14)) == clean


def test_release_frees_the_cache_even_in_mid_generation():
    engine, (prompt,) = build(tiny.model()), tiny.prompts(37)
    (expected,) = engine.generate([prompt], params(n=3))
    request = engine.submit(prompt, params(n=3))
    engine.step()
    cache = weakref.ref(engine._core.runner.cache)
    engine.release()
    engine.release()
    assert cache() is None
    assert drain(engine) == {request: expected}


def test_a_dropped_engine_is_freed_without_the_cycle_collector():
    engine = build(tiny.model())
    engine.generate(tiny.prompts(5), params())
    cache = weakref.ref(engine._core.runner.cache)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()


def test_a_request_may_fill_the_cache_exactly():
    model = tiny.model()
    engine = build(model, pages=2)
    assert_matches(model, engine.generate(tiny.prompts(20), params(n=3, max_tokens=13)))
    with pytest.raises(ValueError, match="34 tokens, but the cache holds 33"):
        engine.generate(tiny.prompts(20), params(max_tokens=14))
