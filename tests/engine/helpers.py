import warnings
from collections import Counter

import tiny
import torch

from fastrl import Engine, SamplingParams


def build(model, pages=None, **options):
    """A CPU engine whose cache has this many pages. A fallback's warning is expected."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastrl: using the slower")
        engine = Engine(model, device="cpu", **options)
    if pages:
        return build(model, cache_bytes=pages * engine._core.runner.page_bytes, **options)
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
    held, pages = [page for sample in scheduler.running for page in sample.pages], scheduler.pages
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
