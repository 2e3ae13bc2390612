"""Given tokens, top log-probs and restricted sampling, against transformers."""

from collections import Counter

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, params, record_plans

kinds = pytest.mark.parametrize("kind", ["llama", "gpt2"])


@kinds
def test_given_tokens_have_the_logprobs_of_transformers(kind):
    model, prompts = tiny.model(kind), tiny.prompts(1, 20, 20, 33)
    given = [[tiny.EOS, 5, 6], *tiny.prompts(1, 40, 16, seed=1)]
    scored = build(model, max_batch=7).score(prompts, given, params(temperature=0.5, n=4, stop_token_ids=[5]))
    assert [(c.prompt_token_ids, c.token_ids) for c in scored] == list(zip(prompts, given, strict=True))
    assert_matches(model, [scored], temperature=0.5, atol=5e-5)


def test_continuations_are_computed_whole_and_share_their_prompt():
    engine, (prompt, *given) = build(tiny.model()), tiny.prompts(33, 50, 60)
    plans = record_plans(engine)
    first = engine.score([prompt] * 2, given)
    assert [plan.rows for plan in plans] == [33 + 49 + 1 + 59]
    assert engine.score([prompt] * 2, given) == first  # now that the continuations too are in the cache


def test_a_continuation_may_be_text_and_a_bad_one_is_named():
    engine = build(tiny.model(), tokenizer=tiny.tokenizer())
    (scored,) = engine.score("in the", " end")
    assert (scored.text, scored.token_ids) == (" end", engine.tokenizer.encode(" end"))
    for given, message in (([[5], []], "prompt 1: the continuation is empty"), ([[5], [5] * 256], "context")):
        with pytest.raises(ValueError, match=message):
            engine.score(["a", "b"], given)
    with pytest.raises(ValueError, match="2 prompts, but 1 continuations"):
        engine.score(["a", "b"], ["c"])


@kinds
def test_top_logprobs_change_no_draw(kind):
    model, prompts = tiny.model(kind), tiny.prompts(9)
    engine = build(model)
    (group,) = engine.generate(prompts, params(n=40, max_tokens=2, temperature=0.7, top_logprobs=3))
    (plain,) = engine.generate(prompts, params(n=40, max_tokens=2, temperature=0.7))
    assert [(c.token_ids, c.logprobs, []) for c in group] == [
        (c.token_ids, c.logprobs, c.top_logprobs) for c in plain
    ]
    for completion in [group[-1], *engine.score(prompts, [[5, 6]], params(temperature=0.7, top_logprobs=3))]:
        values, ids = tiny.logprobs(model, prompts[0], completion.token_ids, 0.7).topk(3)
        assert [list(top) for top in completion.top_logprobs] == ids.tolist()
        found = torch.tensor([list(top.values()) for top in completion.top_logprobs])
        torch.testing.assert_close(found, values.float(), atol=5e-5, rtol=0)


@kinds
def test_restricted_draws_follow_the_renormalised_distribution(kind):
    model, (prompt,), allowed, count = tiny.model(kind), tiny.prompts(5), [200, 9, 77], 2000
    engine = build(model)
    (group,) = engine.generate([prompt], params(n=count, max_tokens=1, allowed_token_ids=allowed))
    drawn = Counter(completion.token_ids[0] for completion in group)
    expected = tiny.logprobs(model, prompt, [0])[0, allowed].softmax(0)
    assert drawn.keys() == set(allowed)
    assert [drawn[token] / count for token in allowed] == pytest.approx(expected.tolist(), abs=0.04)
    assert_matches(model, [group[:5]])  # the log-probs are those before the filter
    ((greedy,),) = engine.generate([prompt], params(max_tokens=1, temperature=0, allowed_token_ids=allowed))
    assert greedy.token_ids == [allowed[expected.argmax()]]
    with pytest.raises(ValueError, match="allowed token id 999 is outside"):
        engine.submit(prompt, params(allowed_token_ids=[999]))


def test_partial_shows_what_has_been_drawn():
    engine = build(tiny.model())
    request = engine.submit([5, 6], params(n=2, max_tokens=4))
    engine.step(), engine.step()
    so_far = engine.partial(request)
    assert [(c.token_ids, c.logprobs, c.finish_reason) for c in so_far] == [
        (c.token_ids[:2], c.logprobs[:2], "") for c in drain(engine)[request]
    ]
    with pytest.raises(ValueError, match="not pending"):
        engine.partial(request)
