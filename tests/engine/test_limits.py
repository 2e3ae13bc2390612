"""Threads, interrupts, and work that must not grow faster than the job."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from engine.helpers import assert_matches, build, drain, gpu_engine, interrupt_at_line, params
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from fastrl import limits
from fastrl.chat import ChatFormat
from fastrl.engine.stopping import MayStop


def test_threads_take_turns():
    engine, prompts, done = build(tiny.model()), tiny.prompts(40, 41, 42, 43), threading.Event()
    expected = [engine.generate([prompt], params(n=3)) for prompt in prompts]

    def release():
        while not done.wait(0.001):
            engine.release()

    with ThreadPoolExecutor(5) as pool:
        releasing = pool.submit(release)
        try:
            assert list(pool.map(lambda p: engine.generate([p], params(n=3)), prompts * 5)) == expected * 5
        finally:
            done.set()
        releasing.result()


@pytest.mark.parametrize("call", ["submit", "cancel", "release", "first step", "update_weights"])
def test_an_interrupt_at_any_line_of_any_call_leaves_the_engine_right(call):
    old, new, (prompt, other) = tiny.model(), tiny.model(seed=1), tiny.prompts(17, 3)
    engine, settings = build(old), params(n=2, max_tokens=3)
    results = [build(model).generate([prompt], settings)[0] for model in (old, new)]
    for count in itertools.count(0, 7 if call in ("first step", "update_weights") else 1):
        engine.update_weights(old.state_dict())
        engine.release()
        kept, dropped = engine.submit(prompt, settings), engine.submit(other, settings)
        if call not in ("first step", "update_weights"):
            engine.step()
        calls = {
            "submit": lambda: engine.submit(other, settings),
            "cancel": lambda dropped=dropped: engine.cancel(dropped),
            "release": engine.release,
            "first step": engine.step,
            "update_weights": lambda: engine.update_weights(new.state_dict()),
        }
        try:
            interrupt_at_line(count, calls[call])
        except KeyboardInterrupt:
            assert drain(engine)[kept] in results[: 2 if call == "update_weights" else 1]  # and no mixture
            assert not engine._core.scheduler.pages.holders
        else:
            break
    assert count > 5


def test_a_suspended_engine_resumes_before_it_computes_and_not_before():
    model, calls = tiny.model(), []
    engine = build(model)
    for block in engine.suspend(lambda: calls.append(engine.update_weights(model.state_dict()))):
        block.fill_(torch.nan)
    engine.submit([5], params())
    assert not calls
    assert_matches(model, drain(engine).values())
    assert len(calls) == 1


def test_the_default_cache_follows_the_memory_of_the_process(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 1 << 20)
    core = build(tiny.model())._core
    assert 0 < core.scheduler.pages.count * core.runner.layout.page_bytes <= 1 << 19


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_a_cache_that_no_longer_fits_is_made_smaller_and_no_request_is_lost(on_a_gpu, monkeypatch):
    model, settings = tiny.model(**tiny.FAMILIES["qwen3_5_text"]), params(n=8, max_tokens=3)
    engine = gpu_engine(model, "reference", "cpu") if on_a_gpu else build(model, pages=32, states=16)
    (expected,), whole = engine.generate(tiny.prompts(20), settings), engine._core.runner.cache.nbytes
    engine.release()
    request, reserve, free = engine.submit(tiny.prompts(20)[0], settings), engine._core.runner.reserve, 0

    def scarce(sizes):
        if engine._core.runner.layout.total_bytes(sizes) > free:
            torch.empty(1 << 60, dtype=torch.uint8)
        reserve(sizes)

    monkeypatch.setattr(engine._core.runner, "reserve", scarce)
    with pytest.raises(RuntimeError, match="allocate"):
        engine.step()
    free = whole // 3
    with pytest.warns(RuntimeWarning, match="no memory for a cache"):
        group = drain(engine)[request]
    assert whole // 8 < engine._core.runner.cache.nbytes <= free
    assert [c.token_ids for c in group] == [c.token_ids for c in expected]
    assert_matches(model, [group], atol=1e-4)


def test_rope_is_computed_only_as_far_as_it_is_used():
    model = tiny.model(max_position_embeddings=1 << 20)
    engine = build(model)
    assert_matches(model, engine.generate(tiny.prompts(1020), params()), atol=1e-4)
    assert 0 < max(map(len, engine._core.runner.rotations.values())) < 4096


def test_a_huge_prompt_is_refused_after_a_few_pieces(monkeypatch):
    engine, lengths = build(tiny.model(max_position_embeddings=1 << 16), tokenizer=tiny.tokenizer()), []
    encode = ChatFormat.encode
    monkeypatch.setattr(
        ChatFormat, "encode", lambda *args, **more: lengths.append(len(args[1])) or encode(*args, **more)
    )
    with pytest.raises(ValueError, match="too long: 15000000 characters"):
        engine.generate(["ab " * 5_000_000])
    assert 1 << 16 <= sum(lengths) < 1 << 18
    assert len(engine.encode("the" * 60_000)) == 60_000  # long, but it fits


def test_cancelling_a_request_does_not_copy_the_queue():
    engine = build(tiny.model())
    requests, queue = [engine.submit([5]) for _ in range(3)], engine._core.scheduler.waiting
    engine.cancel(requests[1])
    assert engine._core.scheduler.waiting is queue
    assert [sample.request for sample in queue] == requests[::2]


def sentence_piece(cleaned):
    pieces = ["▁", "▁a", "a", "b", "▁ab", "b▁", ".", "▁.", *(f"<0x{byte:02X}>" for byte in "€\n".encode())]
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "a"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=cleaned), range(
        len(pieces)
    )


@pytest.mark.parametrize("kind", ["bytes", "sentence piece", "cleaned"])
def test_no_token_that_completes_a_stop_string_is_passed_over(kind):
    bytewise = tiny.tokenizer()
    tokenizer, ids = sentence_piece(cleaned=kind == "cleaned")
    if kind == "bytes":
        tokenizer, ids = bytewise, bytewise.encode("the and a€\n.")

    @given(st.lists(st.sampled_from(ids), min_size=2, max_size=8))
    def holds(tokens):
        before, after = tokenizer.decode(tokens[:-1]), tokenizer.decode(tokens)
        for start, end in itertools.combinations(range(len(after) + 1), 2):
            assert after[start:end] in before or MayStop([after[start:end]], tokenizer)[tokens[-1]]

    holds()


def test_samples_are_decoded_only_after_tokens_that_can_stop_them(monkeypatch):
    engine, calls = build(tiny.model(), tokenizer=tiny.tokenizer()), []
    engine.tokenizer.clean_up_tokenization_spaces = True  # as for Llama 3 and Granite, where it has no effect
    settings = params(n=8, max_tokens=50, stop="</answer>", allowed_token_ids=engine.encode("abcdefg"))
    engine.generate([[5]], settings)
    monkeypatch.setattr(engine.tokenizer, "decode", lambda *args, **more: calls.append(args) or "")
    engine.generate([[5]], settings)
    assert len(calls) <= 2 * 8  # for each one's end, and not for each of 400 tokens
