"""The GPU engine's forward path. With no GPU, its kernels are emulated and its graphs are stood in for."""

import contextlib
import gc
import types
import weakref

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, params, record_plans

from fastrl import Engine
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.graphs import Graphs
from fastrl.engine.native_core import NativeCore
from fastrl.models.architecture import Architecture

backends = pytest.mark.parametrize("target", ["reference", "triton", "cuda"], indirect=True)


def gpu_engine(model, backend, device, dtype=torch.float32, pages=32, max_rows=64):
    tensors = dict(model.named_parameters())
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    runner = GpuRunner(Architecture.of(model), shapes, dtype, torch.empty(0, device=device).device, backend)
    runner.weights.load(tensors)
    runner.max_rows = max_rows
    engine = build(model)
    engine._core = NativeCore(runner, 8, pages * runner.page_bytes)
    return engine


def assert_generates_like_transformers(model, target, length, max_tokens):
    engine = gpu_engine(model, *target)
    engine._core.runner.reserve(32)
    engine._core.runner.cache.fill_(torch.nan)
    # Three samples share a page, and are padded to four rows.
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
    captured = dict(runner.graphs._captured)
    assert len(captured) > 1

    new = tiny.model(seed=1)
    engine.update_weights(new.state_dict())
    assert_matches(new, engine.generate(prompts, stopping), atol=1e-4)
    assert all(runner.graphs._captured[shape] is graph for shape, graph in captured.items())

    request = engine.submit(prompts[0], params(n=3))
    engine.step()
    old = runner.cache
    engine.release()
    old.fill_(torch.nan)
    assert_matches(new, [drain(engine)[request]], atol=1e-4)
    assert not any(runner.graphs._captured.get(shape) is graph for shape, graph in captured.items())
    assert old.isnan().all()


def test_graph_bookkeeping_with_a_stand_in_for_cuda(monkeypatch):
    engine = gpu_engine(tiny.model(), "reference", "cpu")
    runner, capturing = engine._core.runner, []
    forward = runner._forward

    def recorded(step):
        outputs, cache = forward(step), runner.cache

        def replay():  # on the very tensors that were captured
            assert runner.cache is cache
            for fixed, fresh in zip(outputs, forward(step), strict=True):
                fixed.copy_(fresh)

        if capturing:
            capturing.pop().replay = replay
        return outputs

    stand_ins = {
        "Stream": lambda device: object(),
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "CUDAGraph": lambda: types.SimpleNamespace(pool=lambda: (0, 1)),
        "graph": lambda graph, *options: contextlib.nullcontext(capturing.append(graph)),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    runner._forward, runner.graphs = recorded, Graphs(runner.device)
    exercise_graphs(engine)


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
    captured, size, held = dict(runner.graphs._captured), runner.cache.nbytes, torch.cuda.memory_allocated()
    engine.release()
    assert torch.cuda.memory_allocated() <= held - size
    optimiser_state = torch.ones(size // 8, device="cuda")
    assert engine.generate(prompts, params(n=3)) == expected
    assert all(runner.graphs._captured[shape] is graph for shape, graph in captured.items())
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
    assert engine._core.runner.graphs._captured
    cache = weakref.ref(engine._core.runner.cache)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()
