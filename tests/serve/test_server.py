"""`fastrl serve`, as the openai package sees it."""

import asyncio
import itertools
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import forked
import openai
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serve.serving import ASK, TOOLS, client_of, make_engine, running, saying, served, spelt, until

import fastrl
from fastrl import SamplingParams
from fastrl.serve import Server, app, batcher
from fastrl.serve.prompts import Prompter
from fastrl.serve.requests import ChatRequest, CompletionRequest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

IDS = {"return_token_ids": True}
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    return make_engine()


@pytest.fixture(scope="module")
def client(engine):
    with (
        served(engine) as server,
        client_of(server.endpoint) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(batcher, "STREAM_SECONDS", 0)
        yield client


def chat(client, messages=ASK, **options):
    reply = client.chat.completions.create(model="tiny", messages=messages, **options)
    if options.get("stream"):
        return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in reply]
    return ChatCompletion.model_validate(reply.to_dict())  # the client itself accepts any shape


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


def test_a_chat_has_the_templates_ids_the_engines_samples_and_transformers_logprobs(client, engine):
    options = {"n": 3, "seed": 5, "max_tokens": 12, "temperature": 0.7}
    reply = chat(client, logprobs=True, top_logprobs=3, extra_body=IDS, **options)
    prompt = engine.tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    (expected,) = make_engine().generate([prompt], SamplingParams(**options))
    assert reply.prompt_token_ids == prompt
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(prompt),
        sum(len(one.token_ids) for one in expected),
    )
    model = tiny.model(max_position_embeddings=1024)
    for choice, own in zip(reply.choices, expected, strict=True):
        assert (choice.token_ids, choice.message.content) == (own.token_ids, own.text)
        assert choice.finish_reason == own.finish_reason
        table = tiny.logprobs(model, prompt, own.token_ids, 0.7)
        for row, token, entry in zip(table, own.token_ids, choice.logprobs.content, strict=True):
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
                row.topk(3)[0].tolist(), abs=1e-4
            )
        joined = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert joined.decode(errors="replace") == engine.tokenizer.decode(own.token_ids)


def test_completions_take_text_and_ids_one_or_many(client, engine):
    def complete(prompt, **options):
        reply = client.completions.create(
            model="tiny", prompt=prompt, seed=1, extra_body=IDS | ENDLESS, **options
        )
        return reply if options.get("stream") else Completion.model_validate(reply.to_dict()).choices

    texts = ["the end", "another", "the end"]
    ids = [engine.tokenizer.encode(text) for text in texts]
    expected = make_engine().generate(ids, SamplingParams(n=2, seed=1, max_tokens=16, ignore_eos=True))
    expected = [one for group in expected for one in group]
    for prompts in (texts, ids):
        choices = complete(prompts, n=2, logprobs=2)
        assert [(c.index, c.text, c.token_ids) for c in choices] == [
            (i, one.text, one.token_ids) for i, one in enumerate(expected)
        ]
        assert choices[3].prompt_token_ids == ids[1]
        assert choices[3].logprobs.token_logprobs == pytest.approx(expected[3].logprobs)
        assert complete(prompts[0], echo=True)[0].text == texts[0] + expected[0].text
    streamed = [""] * 6
    for chunk in complete(texts, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [one.text for one in expected]


def test_requests_without_a_seed_differ_and_leave_torchs_generator_alone(client):
    state = torch.get_rng_state()
    first, second = (chat(client, max_tokens=8, extra_body=IDS | ENDLESS).choices[0].token_ids for _ in "12")
    assert first != second
    assert torch.equal(state, torch.get_rng_state())


def test_a_stop_string_ends_the_reply_and_is_named(client, engine):
    with saying(engine, lambda _: "one, two. three"):
        (choice,) = chat(client, stop=["three", "o."]).choices
        assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("one, tw", "stop", "o.")
        (choice,) = chat(client, max_tokens=50, max_completion_tokens=2).choices
        assert (choice.message.content, choice.finish_reason) == ("on", "length")


def test_reasoning_and_calls_are_taken_out_of_the_content(client, engine):
    calls = '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call><tool_call>{"name":"mul"}</tool_call>'
    with saying(
        engine, lambda prompt: "<think>\n" * ("<think>" not in prompt) + f"hm\n</think>\n\nSo. {calls}"
    ):
        for variables in ({}, {"think": True}):
            (choice,) = chat(client, tools=TOOLS, extra_body={"chat_template_kwargs": variables}).choices
            message = choice.message
            assert (message.reasoning, message.content, choice.finish_reason) == ("hm", "So.", "tool_calls")
            made = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
            assert made == [("add", {"a": 1}), ("mul", {})]
            assert len({call.id for call in message.tool_calls}) == 2
        with client.chat.completions.stream(model="tiny", messages=ASK, tools=[]) as stream:
            assert stream.get_final_completion().choices[0].message.content == f"So. {calls}"
        assert len(chat(client, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert chat(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


@pytest.mark.parametrize("variables", [{}, {"think": True}])
def test_a_call_that_is_demanded_is_begun_for_the_model(client, engine, variables):
    def script(prompt):
        rest = 'add", "arguments":' if prompt.endswith('<tool_call>{"name": "') else ""
        return rest + ' {"a": 2}}</tool_call>'

    named = {"type": "function", "function": {"name": "mul"}}
    with saying(engine, script):
        for demand, name, reason in (("required", "add", "tool_calls"), (named, "mul", "stop")):
            extra = {"chat_template_kwargs": variables}
            (choice,) = chat(client, tools=TOOLS, tool_choice=demand, extra_body=extra).choices
            (call,) = choice.message.tool_calls
            assert (call.function.name, call.function.arguments, choice.finish_reason) == (
                name,
                '{"a": 2}',
                reason,
            )


def test_a_last_assistant_message_is_continued_only_on_request(client, engine):
    messages = [*ASK, {"role": "assistant", "content": [{"type": "text", "text": "Well, "}]}]
    for goes_on, end in ((False, "Well, <end>\n<start>assistant\n"), (True, "assistant\nWell, ")):
        reply = chat(client, messages, max_tokens=1, extra_body=IDS | {"continue_final_message": goes_on})
        assert engine.tokenizer.decode(reply.prompt_token_ids).endswith(end)


PIECES = [
    "<think>",
    "</think>",
    "\n",
    " ",
    "é",
    "€",
    "word",
    "<",
    "{",
    "}",
    "<tool_call>",
    "</tool_call>",
    "ST",
    "OP",
]
CALL = '{"name": "add", "arguments": {"a": "€"}}'


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([*PIECES, CALL, f"<tool_call>{CALL}</tool_call>"]), max_size=8).map("".join),
    st.sampled_from([[], TOOLS]),
    st.booleans(),
    st.integers(1, 150),
)
def test_a_stream_adds_up_to_the_whole_reply(client, engine, text, tools, think, limit):
    extra = IDS | {"chat_template_kwargs": {"think": think}}
    options = {
        "tools": tools,
        "stop": "STOP",
        "seed": 0,
        "max_tokens": limit,
        "logprobs": True,
        "extra_body": extra,
    }
    with saying(engine, lambda _: text):
        whole = chat(client, **options)
        first, *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert (first.choices[0].delta.role, first.prompt_token_ids) == ("assistant", whole.prompt_token_ids)
    assert (last.choices, last.usage) == ([], whole.usage)
    (choice,), parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    for name in ("content", "reasoning"):
        assert "".join(getattr(p.delta, name, "") or "" for p in parts) == (
            getattr(choice.message, name, "") or ""
        )
    calls = [call.to_dict() for part in parts for call in part.delta.tool_calls or ()]
    assert calls == [call.to_dict() | {"index": i} for i, call in enumerate(choice.message.tool_calls or ())]
    assert [token for part in parts for token in part.token_ids] == choice.token_ids
    assert [entry.bytes for p in parts for entry in p.logprobs.content] == [
        e.bytes for e in choice.logprobs.content
    ]
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join), st.booleans(), st.data())
def test_a_draft_says_everything_once_wherever_its_chunks_end(engine, text, is_chat, data):
    kind, fields = (ChatRequest, {"messages": ASK}) if is_chat else (CompletionRequest, {"prompt": "a"})
    request, prompter = kind(stop="STOP", **fields), Prompter(engine)
    reader = prompter.exchange(request, prompter.prompts(request), SamplingParams(), "").reader(0)
    ids = spelt(engine.tokenizer, "".join(text.partition("STOP")[:2]))
    draft, cuts = reader.draft(), sorted(data.draw(st.sets(st.integers(0, len(ids) - 1))))
    parts = [draft.extend(ids[start:end]) for start, end in itertools.pairwise([0, *cuts])]
    whole = reader.message(fastrl.Completion(ids, [], "", "length", []), 0)
    parts.append(draft.rest(whole))
    for name in ("content", "reasoning_content"):
        assert "".join(part.get(name, "") for part in parts) == whole.get(name, "")


def test_a_stream_speaks_before_it_ends_and_a_client_that_leaves_frees_its_request(monkeypatch):
    engine = make_engine()
    step, steps = engine.step, threading.Semaphore(0)
    monkeypatch.setattr(engine, "step", lambda: step() if steps.acquire(timeout=0.002) else {})
    with served(engine) as server, client_of(server.endpoint) as client, saying(engine, lambda _: "go " * 99):
        steps.release(3)
        with client.chat.completions.create(model="tiny", messages=ASK, stream=True) as stream:
            assert (
                next(chunk for chunk in stream if chunk.choices[0].delta.content).choices[0].finish_reason
                is None
            )
            assert server.queued == 1
        until(lambda: not server.queued)
        with pytest.raises(openai.APITimeoutError):
            chat(client, n=2, timeout=0.2)
        until(lambda: not server.queued)
    assert step() == {}
    assert not engine._core.scheduler.pages.holders


def test_concurrent_requests_share_steps_and_their_prefix(monkeypatch):
    engine, plans = make_engine(), []
    run = engine._core.runner.run
    monkeypatch.setattr(engine._core.runner, "run", lambda plan: plans.append(plan) or run(plan))
    prompts = [tiny.prompts(64)[0] + [10 + number] for number in range(8)]

    async def ask(server):
        async with client_of(server.endpoint, openai.AsyncOpenAI) as client:
            options = {"model": "tiny", "max_tokens": 5, "seed": 0, "extra_body": IDS | ENDLESS}
            return await asyncio.gather(*(client.completions.create(prompt=p, **options) for p in prompts))

    with Server(engine, "tiny") as server, ThreadPoolExecutor() as pool:
        replies = pool.submit(asyncio.run, ask(server))
        until(lambda: server.queued == 8)
        with running(server):
            drawn = [reply.choices[0].token_ids for reply in replies.result()]
    assert [plan.rows for plan in plans] == [64 + 8, 8, 8, 8, 8]
    alone = SamplingParams(max_tokens=5, seed=0, ignore_eos=True)
    assert drawn == [engine.generate([prompt], alone)[0][0].token_ids for prompt in prompts]


def test_a_full_queue_refuses_and_a_closing_server_says_so():
    with Server(make_engine(), "tiny", max_queue=3) as server, ThreadPoolExecutor() as pool:
        client = client_of(server.endpoint)
        waiting = pool.submit(chat, client, n=2)
        until(lambda: server.queued == 2)
        with pytest.raises(openai.RateLimitError, match="holds 2 of 3"):
            chat(client, n=2)
        with pytest.raises(openai.BadRequestError, match="more than the queue's 3"):
            chat(client, n=4)
        server.stop()
        server.run()
        assert waiting.exception().status_code == 503


def test_an_engine_that_fails_costs_only_the_requests_in_it(monkeypatch):
    engine = make_engine()
    with served(engine) as server, client_of(server.endpoint) as client:
        step, left = engine.step, iter([True])
        with monkeypatch.context() as patch:
            patch.setattr(engine, "step", lambda: step() if next(left, False) else 1 / 0)
            with (
                pytest.warns(RuntimeWarning, match="engine failed"),
                pytest.raises(openai.APIError, match="ZeroDiv"),
            ):
                chat(client, stream=True, extra_body=ENDLESS)
        assert chat(client, max_tokens=1).usage.completion_tokens == 1


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BROKEN_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "gpt"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages[0].content"),
        ({"messages": [*ASK, BROKEN_CALL]}, 400, "messages[1].tool_calls[0]"),
        ({"messages": [{"role": "user", "content": "x" * 1024}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 300_000}]}, 400, "messages"),
        ({"max_tokens": 1020}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 1025}, 400, "n"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"stop": [""]}, 400, "stop[0]"),
        ({"stop_token_ids": [-1]}, 400, None),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"tools": [{"name": "add"}]}, 400, "tools[0]"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"bad_words": ["no"]}, 400, "bad_words"),
        ({"allowed_token_ids": [5]}, 400, "allowed_token_ids"),
        ({"include_stop_str_in_output": True}, 400, "include_stop_str_in_output"),
        ({"truncate_prompt_tokens": 5}, 400, "truncate_prompt_tokens"),
        ({"documents": [{"text": "a"}]}, 400, "documents"),
        ({"add_generation_prompt": False}, 400, "add_generation_prompt"),
        ({"echo": True}, 400, "echo"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [5, 10**6]}, 400, "prompt"),
        ({"prompt": ["a", 5]}, 400, "prompt"),
        ({"prompt": "a", "echo": True, "logprobs": 0}, 400, "echo"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_openais_error_and_names_its_field(client, fields, status, param):
    path = "/completions" if "prompt" in fields else "/chat/completions"
    with pytest.raises(openai.APIStatusError) as raised:
        client.post(path, cast_to=object, body={"model": "tiny", "messages": ASK} | fields)
    assert (raised.value.status_code, raised.value.param, raised.value.type) == (
        status,
        param,
        "invalid_request_error",
    )
    assert (raised.value.code == "context_length_exceeded") == (
        "maximum context length" in raised.value.message
    )


def test_what_changes_nothing_is_accepted(client):
    harmless = {
        "user": "me",
        "store": False,
        "frequency_penalty": 0,
        "logit_bias": {},
        "extra_body": {"bad_words": [], "include_stop_str_in_output": False, "add_generation_prompt": True},
        "stop": None,
        "tools": None,
    }
    assert chat(client, max_tokens=1, response_format={"type": "text"}, **harmless).choices


def test_bad_bodies_and_unknown_routes_get_openais_errors(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY", 1000)
    for path, content, status in [
        ("/chat/completions", b"{", 400),
        ("/chat/completions", b"[]", 400),
        ("/chat/completions", b"\xff", 400),
        ("/chat/completions", b" " * 1001, 413),
        ("/chat/completions", iter([b" " * 600] * 2), 413),
        ("/responses", b"{}", 404),
        ("/models", b"{}", 405),
    ]:
        with pytest.raises(openai.APIStatusError) as raised:
            client.post(path, cast_to=object, content=content)
        assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")


def test_a_key_is_checked_and_without_one_a_web_page_is_refused(client, engine):
    for header in ({"Host": "site.example"}, {"Origin": "https://site.example"}, {"Origin": "null"}):
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers=header)
    with Server(engine, "tiny", api_key="secret") as server:
        assert urlsplit(server.endpoint.base_url).hostname == "127.0.0.1"
        assert client_of(server.endpoint).models.list().data
        with pytest.raises(openai.AuthenticationError):
            chat(client_of(server.endpoint, api_key="secreT"))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_an_outside_address_needs_a_key_before_anything_is_bound(engine, host, monkeypatch):
    monkeypatch.delenv("FASTRL_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    with pytest.raises(ValueError, match="not a loopback address"):
        Server(engine, "tiny", host=host)
    for flag, cause in (("", "FASTRL_API_KEY"), ("--api-key ''", "not empty")):
        status, _, err = forked.fastrl(f"serve --model missing --host '{host}' {flag}")
        assert (status, cause in err) == (1, True)


def test_the_command_serves_until_it_is_terminated(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRL_API_KEY", "secret")
    run, asked = Server.run, []

    def ask(endpoint):
        try:
            assert endpoint.api_key == "secret"
            taken = forked.main(
                ["serve", "--model", "missing", "--port", str(urlsplit(endpoint.base_url).port)]
            )
            return taken, chat(client_of(endpoint), max_tokens=2, extra_body=ENDLESS).usage.completion_tokens
        finally:
            signal.raise_signal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(
            Server, "run", lambda self: asked.append(pool.submit(ask, self.endpoint)) or run(self)
        )
        status, out, err = forked.fastrl(f"serve --model {tiny.save(tmp_path)} --name tiny --port 0")
    assert (status, asked[0].result()) == (0, (1, 2))
    assert out.startswith("Serving tiny at http://127.0.0.1:")
    assert "cannot listen on 127.0.0.1" in err
