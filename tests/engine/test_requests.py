"""Stopping, and the life of a request."""

import itertools

import numpy as np
import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, interrupt_at_line, params, scripted

from fastrl import SamplingParams

TOKENIZER = tiny.tokenizer()


def recite(script, **settings):
    """The completion of a model that continues the script's first token with the rest."""
    tokens = TOKENIZER.encode(script)
    assert len(set(tokens)) == len(tokens)
    engine = build(scripted(tokens), tokenizer=TOKENIZER)
    settings = SamplingParams(**{"max_tokens": len(tokens) - 1} | settings)
    ((completion,),) = engine.generate([tokens[:1]], settings)
    assert len(completion.logprobs) == len(completion.token_ids)
    return TOKENIZER.decode(completion.token_ids), completion.text, completion.finish_reason


@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        (">xy<end>z", {}, ("xy<end>", "xy", "stop")),
        (">xy<end>z", {"ignore_eos": True}, ("xy<end>z", "xyz", "length")),
        (">xy<end>z", {"max_tokens": 3}, ("xy<end>", "xy", "stop")),
        (">xy<end>z", {"max_tokens": 2}, ("xy", "xy", "length")),
        (">xyz", {"stop_token_ids": TOKENIZER.encode("y"), "ignore_eos": True}, ("xy", "x", "stop")),
        (">x<pad>z", {"stop_token_ids": 0}, ("x<pad>", "x", "stop")),
        (">x<pad>z", {"stop_token_ids": np.array([0, 1])}, ("x<pad>", "x", "stop")),
        (">xyz12", {"stop": "yz1"}, ("xyz1", "x", "stop")),
        (">xythez", {"stop": "yt"}, ("xythe", "x", "stop")),  # ends inside the token "the"
        (">xythez", {"stop": "h"}, ("xythe", "xyt", "stop")),
        (">xythez", {"stop": ["e", "yth"]}, ("xythe", "x", "stop")),
        (">x€z", {"stop": "€"}, ("x€", "x", "stop")),  # one character, three tokens
        (">xyz", {"stop": ">x"}, ("xyz", "xyz", "length")),  # the prompt does not count
        (">x<start>z", {"stop": "<start>"}, ("x<start>", "x", "stop")),
        (">x<pad>yz", {"stop": "xy"}, ("x<pad>yz", "xyz", "length")),
    ],
)
def test_stopping(script, settings, expected):
    assert recite(script, **settings) == expected


def test_every_end_token_of_the_generation_config_stops():
    model = scripted([5, 6, 7, 8])
    model.generation_config.eos_token_id = [2, 7]
    assert build(model).generate([[5]])[0][0].token_ids == [6, 7]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_id_that_is_both_padding_and_end_is_attended_to(kind):
    model = tiny.model(kind, pad_token_id=2)
    assert_matches(model, build(model).generate([[5, 2, 6], [2]], params()))


def test_an_id_that_is_both_padding_and_end_stays_in_the_completion():
    model = scripted([6, 7, 8, 2])
    model.generation_config.pad_token_id = 2
    assert build(model).generate([[5, 2, 6]])[0][0].token_ids == [7, 8, 2]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generation_ends_with_the_context(kind):
    model = tiny.model(kind)
    groups = build(model).generate(tiny.prompts(253, 255), params(max_tokens=10**12))
    assert [(len(c.token_ids), c.finish_reason) for (c,) in groups] == [(3, "length"), (1, "length")]
    assert_matches(model, groups, atol=1e-4)


def test_forms_of_prompts():
    engine, chat = build(tiny.model(), tokenizer=TOKENIZER), [{"role": "user", "content": "hi"}]
    ids = TOKENIZER.encode("other")
    expected = engine.generate([ids], params())
    for prompts in ("other", ["other"], iter(["other"]), torch.tensor([ids]), np.array([ids]), (tuple(ids),)):
        assert engine.generate(prompts, params()) == expected
    assert engine.generate(chat, params()) == engine.generate([chat], params())
    assert engine.generate([]) == []


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_submit_step_and_cancel(kind):
    engine, prompts = build(tiny.model(kind), max_batch=4), tiny.prompts(20, 7, 33, 5)
    settings = [params(n=2, max_tokens=6), params(n=2), params(temperature=0.3, max_tokens=2), params(n=3)]
    assert engine.step() == {}
    first, running = engine.submit(prompts[0], settings[0]), engine.submit(prompts[1], settings[1])
    assert engine.step() == {}
    late, waiting = engine.submit(prompts[2], settings[2]), engine.submit(prompts[3], settings[3])
    with pytest.raises(RuntimeError, match="unfinished"):
        engine.generate(prompts)
    engine.cancel(running, waiting, 999)
    results = [engine.step() for _ in range(6)]
    assert [list(result) for result in results] == [[], [late], [], [], [first], []]
    for index, group in ((0, results[4][first]), (2, results[1][late])):
        (alone,) = engine.generate([prompts[index]], settings[index])
        assert [c.token_ids for c in group] == [c.token_ids for c in alone]


def test_an_interrupt_at_any_line_of_a_step_loses_nothing():
    engine, prompts = build(tiny.model()), tiny.prompts(17, 3)
    settings = [params(n=2, max_tokens=2), params(max_tokens=3)]
    expected = [engine.generate([prompt], each)[0] for prompt, each in zip(prompts, settings, strict=True)]
    for count in itertools.count():
        first = engine.submit(prompts[0], settings[0])
        engine.step()
        second = engine.submit(prompts[1], settings[1])
        try:
            interrupt_at_line(count, engine.step)  # which copies a page, admits a request and finishes one
        except KeyboardInterrupt:
            assert drain(engine) == {first: expected[0], second: expected[1]}
            assert not engine._core.scheduler.pages.holders
        else:
            break
    assert count > 100


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_interrupted_generate_leaves_the_engine_usable(kind):
    engine, prompts = build(tiny.model(kind)), tiny.prompts(17, 3)
    expected = engine.generate(prompts, params(n=2))
    for count in range(0, 700, 67):
        with pytest.raises(KeyboardInterrupt):
            interrupt_at_line(count, lambda: engine.generate(prompts, params(n=2)))
        assert engine.generate(prompts, params(n=2)) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_engine_made_in_inference_mode_works_outside_it(kind):
    model = tiny.model(kind)
    with torch.inference_mode():
        engine = build(model)
        engine.generate(tiny.prompts(20), params(n=2))
    engine.update_weights(model.state_dict())
    assert_matches(model, engine.generate(tiny.prompts(20), params(n=2)))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_callers_autocast_does_not_lower_the_precision(kind):
    model = tiny.model(kind)
    with torch.autocast("cpu", torch.bfloat16):
        groups = build(model).generate(tiny.prompts(20), params())
    assert_matches(model, groups)
