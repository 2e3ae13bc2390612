import itertools
import sys
import warnings
from collections import Counter
from pathlib import Path

import tiny
import torch

import fastrl.engine
from fastrl import Engine, SamplingParams
from fastrl.engine.cache import STATES
from fastrl.engine.gpu_runner import GpuRunner
from fastrl.engine.native_core import NativeCore
from fastrl.engine.weights import WeightNames, Weights
from fastrl.models.families import describe


def build(model, pages=None, states=0, **options):
    """A CPU engine whose cache has this many pages. A fallback's warning is expected."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastrl: using the slower")
        engine = Engine(model, device="cpu", **options)
    if pages:
        return build(model, cache_bytes=budget(engine._core.runner, pages, states), **options)
    return engine


def budget(runner, pages, states):
    return pages * runner.layout.page_bytes + states * runner.layout.bytes[STATES]


def gpu_engine(model, backend, device, dtype=torch.float32, pages=32, max_rows=64, max_batch=8, weights=None):
    tensors, spec = dict(model.named_parameters()), describe(model)
    if weights is None:
        weights = Weights.dense(
            spec, {name: x.shape for name, x in tensors.items()}, dtype, torch.device(device)
        )
        weights.load(tensors)
    runner = GpuRunner(spec, weights, max_batch, backend)
    runner.max_rows = max_rows
    engine = build(tiny.model(vocab_size=spec.vocab))
    engine._core = NativeCore(runner, max_batch, budget(runner, pages, 2 * max_batch))
    engine.context, engine._weight_names = spec.context, WeightNames(model)
    return engine


def params(**settings):
    return SamplingParams(**{"max_tokens": 8, "seed": 0, "ignore_eos": True} | settings)


def record_plans(engine):
    """The list that every later step's plan is appended to."""
    plans, runner = [], engine._core.runner
    run = runner.run
    runner.run = lambda plan: plans.append(plan) or run(plan)
    return plans


def check_pages(scheduler):
    """Every page is in exactly one place, and held by just the samples that run."""
    running, windows, states = scheduler.running, scheduler.windows, scheduler.states
    pools = [(scheduler.pages, [page for sample in running for page in sample.pages])]
    if windows:
        pools.append((windows.pages, [page for s in running for page in s.window_pages[s.window_start :]]))
    if states:
        pools.append((states.slots, [*(sample.state for sample in running), *states.unwritten.values()]))
    for pages, held in pools:
        assert pages.holders == Counter(held)
        everywhere = [*pages.holders, *pages._free, *pages._idle, *range(pages._untouched, pages.count)]
        assert sorted(everywhere) == list(range(pages.count))


def drain(engine):
    results = {}
    while engine._pending:
        results |= engine.step()
    return results


@torch.no_grad()
def assert_matches(model, groups, atol=2e-5, temperature=1.0, greedy=False):
    """The log-probs are those that transformers gives the same tokens."""
    completions = [completion for group in groups for completion in group]
    assert completions
    for completion in completions:
        expected = tiny.logprobs(model, completion.prompt_token_ids, completion.token_ids, temperature).cpu()
        chosen = expected[range(len(expected)), completion.token_ids]
        torch.testing.assert_close(torch.tensor(completion.logprobs).double(), chosen, atol=atol, rtol=0)
        if greedy:
            assert completion.token_ids == expected.argmax(1).tolist()


def scripted(tokens):
    """A model whose next token after each of `tokens` is surely the one that follows it there."""
    model = tiny.model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.zero_()
        model.model.embed_tokens.weight[tokens] = torch.eye(32)[: len(tokens)]
        model.lm_head.weight[tokens[1:]] = 10 * torch.eye(32)[: len(tokens) - 1]
    return model


def interrupt_at_line(count, function):
    """Calls `function`, with a KeyboardInterrupt at the count-th line that the engine's code runs."""
    folder, lines = str(Path(fastrl.engine.__file__).parent), itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return function()
    finally:
        sys.settrace(previous)
