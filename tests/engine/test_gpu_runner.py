"""The GPU engine's forward path. With no GPU, its kernels are emulated and its graphs are stood in for."""

import contextlib
import gc
import random
import weakref

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, gpu_engine, params, record_plans
from torch.utils._python_dispatch import TorchDispatchMode

from fastrl import Engine
from fastrl.engine.graphs import Graphs
from fastrl.models import lora
from fastrl.models.working import WorkingWeights

backends = pytest.mark.parametrize("target", ["reference", "triton", "cuda"], indirect=True)


def assert_generates_like_transformers(model, target, length, max_tokens):
    engine = gpu_engine(model, *target)
    engine._core.runner.reserve(engine._core.scheduler.sizes)
    engine._core.runner.cache.fill_(torch.nan)
    # Three samples share a page, and are padded to eight rows.
    groups = engine.generate(tiny.prompts(length), params(n=3, max_tokens=max_tokens))
    assert_matches(model, groups, atol=1e-4)


@backends
def test_a_group_with_padding_rows(target):
    settings = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 22, "attention_bias": True}
    model = tiny.model(**tiny.VARIANTS["qwen3-first-layer-slides"] | settings | {"sliding_window": 9})
    assert_generates_like_transformers(model, target, length=17, max_tokens=2)


@backends
def test_every_variant(target):
    if target.emulated:
        pytest.skip("too many steps to emulate")
    for settings in tiny.VARIANTS.values():
        assert_generates_like_transformers(tiny.model(**settings), target, length=26, max_tokens=9)


@backends
def test_bfloat16(target):
    model = tiny.model("qwen3", num_hidden_layers=1, num_key_value_heads=1)
    engine = gpu_engine(model, *target, torch.bfloat16)
    assert_matches(model, engine.generate(tiny.prompts(2), params(max_tokens=2)), atol=0.15)


@backends
def test_chunks_shared_prefixes_and_preemption(target):
    if target.emulated:
        pytest.skip("too many steps to emulate")
    model, (common, *tails) = tiny.model(), tiny.prompts(35, 1, 9)
    engine = gpu_engine(model, *target, pages=7, max_rows=20)
    plans = record_plans(engine)
    prompts = [common + tails[0], common + tails[1], [5]]
    assert_matches(model, engine.generate(prompts, params(n=3, max_tokens=20)), atol=1e-4)
    assert not plans[0].draws
    assert engine._core.scheduler.preemptions > 0
    assert_matches(model, engine.generate(prompts, params(temperature=0)), atol=1e-4, greedy=True)


def exercise_graphs(engine):
    """Replays see fresh inputs, fresh weights and a cache that has moved."""
    runner, prompts = engine._core.runner, tiny.prompts(21, 3)
    stopping = params(n=3, max_tokens=20, stop_token_ids=range(100, 130))
    assert_matches(tiny.model(), engine.generate(prompts, stopping), atol=1e-4)
    captured = dict(runner.graphs.captured)
    assert len(captured) > 1

    new = tiny.model(seed=1)
    engine.update_weights(new.state_dict())
    assert_matches(new, engine.generate(prompts, stopping), atol=1e-4)
    assert all(runner.graphs.captured[shape] is graph for shape, graph in captured.items())

    request = engine.submit(prompts[0], params(n=3))
    engine.step()
    old = runner.cache
    engine.release()
    old.fill_(torch.nan)
    assert_matches(new, [drain(engine)[request]], atol=1e-4)
    assert not any(runner.graphs.captured.get(shape) is graph for shape, graph in captured.items())
    assert old.isnan().all()


@pytest.fixture
def with_graphs(monkeypatch):
    """Gives a CPU engine graphs that replay a call on the very cache that was captured."""

    class Graph:
        def __init__(self, forward, shape):
            self.forward, self.shape = forward.func, shape
            self.cache = weakref.ref(forward.args[0])

        def replay(self):
            self.forward(self.cache(), self.shape)

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(Graphs, "_capture", lambda self, *call: Graph(*call))

    def give(engine):
        engine._core.runner.graphs = Graphs(torch.device("cpu"))
        return engine

    return give


def test_graph_bookkeeping_with_a_stand_in_for_cuda(with_graphs):
    exercise_graphs(with_graphs(gpu_engine(tiny.model(), "reference", "cpu")))


def test_every_step_of_episodes_replays_a_graph_that_is_captured_once_in_a_run(with_graphs):
    model, rng = tiny.model(num_hidden_layers=1), random.Random(0)
    engine = with_graphs(gpu_engine(model, "reference", "cpu", pages=64, max_batch=12))
    plans, graphs = record_plans(engine), engine._core.runner.graphs
    for update in range(2):
        turns = {
            engine.submit(prompt, params(max_tokens=3)): 2 for prompt in tiny.prompts(*[9] * 12, seed=update)
        }
        while turns:
            for request, (reply,) in engine.step().items():
                assert_matches(model, [[reply]], atol=1e-4)
                if left := turns.pop(request):
                    history = reply.prompt_token_ids + reply.token_ids + [7] * rng.randint(1, 9)
                    turns[engine.submit(history, params(max_tokens=rng.randint(1, 9)))] = left - 1
        engine.suspend(lambda: engine.update_weights(model.state_dict()))
    assert sum(bool(plan.decoding and plan.spans) for plan in plans) > len(plans) / 3
    assert graphs.captures + graphs.replays == len(plans)
    assert graphs.captures == len(graphs.captured) <= 3


def test_a_step_is_started_before_the_last_is_read_with_one_copy_each_way():
    engine = gpu_engine(tiny.model(), "reference", "cpu")
    engine.submit(tiny.prompts(16)[0], params(n=3))
    engine.step()
    runner, events = engine._core.runner, []
    runner.decoder.forward, run = lambda cache, shape: events.append("forward"), runner.run

    def noting(plan):
        read, number = run(plan), plan.positions[0]
        return lambda: events.append(f"read {number}") or read()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            events.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    runner.run = noting
    engine.step()
    events.clear()
    with Watching():
        engine.step()
    assert [event for event in events if event != "slice"] == ["copy_", "forward", "copy_", "read 17"]


@backends
def test_running_ahead_changes_no_sample(target):
    if target.emulated:
        pytest.skip("too many steps to emulate")
    model, prompts = tiny.model(), tiny.prompts(21, 3, 16)
    settings = params(n=3, max_tokens=20, stop_token_ids=range(100, 130), allowed_token_ids=range(110, 200))
    expected = build(model).generate(prompts, settings)
    for pages in (4, 32):
        engine = gpu_engine(model, *target, pages=pages)
        groups = engine.generate(prompts, settings)
        assert [[c.token_ids for c in group] for group in groups] == [
            [c.token_ids for c in g] for g in expected
        ]
        assert_matches(model, [engine.score(prompts, tiny.prompts(30, 1, 9, seed=1))], atol=1e-4)


@backends
def test_an_unmerged_adapter_on_a_learners_working_weights(target):
    model = tiny.model("qwen2", num_hidden_layers=1).to(target.device)
    lora.add_adapter(model, 2, 4.0)
    working = WorkingWeights(model, torch.float32)
    engine = gpu_engine(model, *target, weights=working)
    for layer in lora.adapted(model).values():
        layer.lora_B.data.normal_(0, 0.2)
    working.refresh()
    assert_matches(model, engine.generate(tiny.prompts(3), params(max_tokens=2)), atol=1e-4)


on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
capturable = pytest.mark.parametrize("target", ["triton", "cuda"], indirect=True)


@on_a_gpu
@capturable
def test_graphs(target):
    exercise_graphs(gpu_engine(tiny.model(), *target))


@on_a_gpu
@capturable
def test_release_gives_memory_back_and_graphs_survive_it(target):
    engine, prompts = (
        gpu_engine(tiny.model(max_position_embeddings=1 << 16), *target, pages=1 << 14),
        [[5, 6]],
    )
    runner = engine._core.runner
    expected = engine.generate(prompts, params(n=3))
    captured, size, held = dict(runner.graphs.captured), runner.cache.nbytes, torch.cuda.memory_allocated()
    engine.release()
    assert torch.cuda.memory_allocated() <= held - size
    optimiser_state = torch.ones(size // 8, device="cuda")
    assert engine.generate(prompts, params(n=3)) == expected
    assert all(runner.graphs.captured[shape] is graph for shape, graph in captured.items())
    assert (optimiser_state == 1).all()


@on_a_gpu
def test_graphs_survive_the_loss_of_the_cublas_workspace():
    engine, prompts = Engine(tiny.model().cuda(), cache_bytes=1 << 22), [[5, 6]]
    expected = engine.generate(prompts, params(n=3))
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's own graphs do
    torch.cuda.empty_cache()
    assert engine.generate(prompts, params(n=3)) == expected


@on_a_gpu
def test_the_public_engine_uses_graphs_and_is_freed_when_dropped():
    model = tiny.model("qwen3").cuda()
    engine = Engine(model, cache_bytes=1 << 22)
    assert_matches(model, engine.generate(tiny.prompts(40, 3), params(n=20)), atol=0.15)
    assert engine._core.runner.graphs.captured
    cache = weakref.ref(engine._core.runner.cache)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()
