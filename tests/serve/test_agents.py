"""What an agent's calls add up to."""

import asyncio
import functools
import json
import os
import threading
import time
import warnings
from types import SimpleNamespace

import openai
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from serve.serving import ASK, TOOLS, client_of, make_engine, saying, spelt, until

from fastrl import SamplingParams
from fastrl.rollout.arena import Limits, from_episode
from fastrl.rollout.collector import Collector
from fastrl.serve import agents, batcher
from fastrl.serve.agents import AgentPlayer
from fastrl.types import Problem
from fastrl.user_code import calling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

IDS = {"return_token_ids": True}
PARAMS = SamplingParams(max_tokens=6, seed=3)
LONG = SamplingParams(max_tokens=200, seed=3)
CALL = '<think>\nthe sum\n</think>\n\n<tool_call>{"arguments":{"b":2,"a":1.0},"name":"add"}</tool_call>'


@pytest.fixture(scope="module")
def engine():
    return make_engine()


def play(engine, agent, params=PARAMS, problems=1, **limits):
    problems = [Problem(ASK, {"number": number}) for number in range(problems)]
    return AgentPlayer(engine, agent, Limits(**{"timeout": 120} | limits))(problems, params)


def ask(endpoint, messages=ASK, **options):
    with client_of(endpoint) as client:
        return client.chat.completions.create(model="any", messages=messages, extra_body=IDS, **options)


def turns(trajectory):
    """Each turn's context and its own tokens."""
    assert "error" not in trajectory.info, trajectory.info["error"]
    ids, starts = trajectory.token_ids, [0, *trajectory.branches]
    return [
        (ids[max(s for s in starts if s <= turn.start) : turn.start], ids[turn.start : turn.end])
        for turn in trajectory.turns
    ]


def seen(replies):
    return [(reply.prompt_token_ids, choice.token_ids) for reply in replies for choice in reply.choices]


def then(reply, text="and?"):
    return [reply.choices[0].message, {"role": "user", "content": text}]


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.sampled_from(["on", "on", "back", "side", "edit"]), st.integers(1, 2)), max_size=5)
)
def test_exactly_what_was_sampled_is_trained_in_the_context_that_it_had(engine, moves):
    replies = []

    def agent(endpoint, problem):
        messages = problem.prompt
        for move, n in [("on", 1), *moves]:
            if move == "back":
                messages = messages[:-2] or messages
            elif move == "edit":
                messages = [{"role": "user", "content": f"edit {len(replies)}"}, *messages[1:]]
            aside = [{"role": "user", "content": "aside"}]
            replies.append(ask(endpoint, aside if move == "side" else messages, n=n))
            messages += [] if move == "side" else then(replies[-1])
        return 0.5

    (episode,) = play(engine, agent)
    assert sorted(turns(episode)) == sorted(seen(replies))
    assert turns(episode)[-1] in seen(replies[-1:])
    assert [turn.reward for turn in episode.turns] == [None] * (len(episode.turns) - 1) + [0.5]
    if all(move in (("on", 1), ("side", 1)) for move in moves):
        assert len(episode.branches) == moves.count(("side", 1))
    model = tiny.model(max_position_embeddings=1024)
    expected = [tiny.logprobs(model, context, ids)[range(len(ids)), ids] for context, ids in turns(episode)]
    assert episode.logprobs == pytest.approx([x for part in expected for x in part.tolist()], abs=1e-4)
    assert len(ASK) == 1


def respelt(message):
    """As a framework keeps it: other ids, keys, spaces and numbers, and no reasoning."""
    arguments = json.dumps({"a": 1, "b": 2.0}, indent=2)
    call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "name": "helper", "content": [], "tool_calls": [call]}, "mine"


@pytest.mark.parametrize("echo", [lambda message: (message, message.tool_calls[0].id), respelt])
def test_a_tool_call_joins_however_the_client_spells_it(engine, echo):
    def agent(endpoint, problem):
        messages = problem.prompt
        for _ in range(2):
            message, call = echo(ask(endpoint, messages, tools=TOOLS).choices[0].message)
            messages += [message, {"role": "tool", "tool_call_id": call, "content": "3"}]
        return float(ask(endpoint, messages, tools=TOOLS).choices[0].message.content)

    with saying(engine, lambda prompt: "3" if prompt.count("<start>tool\n") == 2 else CALL):
        (episode,) = play(engine, agent, LONG)
    tokenizer = engine.tokenizer
    opening = tokenizer.apply_chat_template(ASK, TOOLS, add_generation_prompt=True, return_dict=False)
    turn = [*spelt(tokenizer, CALL), tiny.EOS, *tokenizer.encode("\n<start>tool\n3<end>\n<start>assistant\n")]
    assert episode.token_ids == [*opening, *turn, *turn, *tokenizer.encode("3<end>")]
    assert (episode.branches, episode.reward, episode.terminated) == ((), 3.0, True)
    assert episode.info["prompt"] == ASK
    assert [m["role"] for m in episode.info["completion"]] == ["assistant", "tool"] * 2 + ["assistant"]


def test_what_was_written_for_the_model_is_context_and_no_action(engine):
    rest = ' {"b":2,"a":1}}</tool_call>'

    def agent(endpoint, problem):
        message = ask(endpoint, tools=TOOLS[:1], tool_choice="required").choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
        messages, begun = [*ASK, message, result], {"role": "assistant", "content": "It is "}
        with client_of(endpoint) as client:
            options = {"model": "", "tools": TOOLS[:1], "extra_body": {"continue_final_message": True}}
            begun["content"] += (
                client.chat.completions.create(messages=[*messages, begun], **options)
                .choices[0]
                .message.content
            )
        ask(endpoint, [*messages, begun, *ASK], tools=TOOLS[:1])

    with saying(engine, lambda prompt: rest if prompt.endswith('"arguments":') else "three"):
        (episode,) = play(engine, agent, LONG)
    assert [engine.tokenizer.decode(ids) for _, ids in turns(episode)] == [
        f"{rest}<end>",
        *["three<end>"] * 2,
    ]
    assert (episode.branches, episode.reward) == ((), None)


def test_text_completions_join_as_text_and_as_ids(engine):
    def agent(endpoint, problem):
        with client_of(endpoint) as client:
            complete = functools.partial(client.completions.create, model="", max_tokens=5, extra_body=IDS)
            last = complete(prompt="Q: " + complete(prompt="Q: ").choices[0].text + "\nQ: ").choices[0]
            complete(prompt=[*last.prompt_token_ids, *last.token_ids, 9])

    with saying(engine, lambda _: "the other"):
        (episode,) = play(engine, agent)
    assert (len(turns(episode)), episode.branches) == (3, ())
    assert turns(episode)[1][0][3:8] == spelt(engine.tokenizer, "the o")


@pytest.mark.parametrize(("result", "branches"), [("\nSeen: 3\n", 0), ("\n\nSeen: 3\n", 1), (" = 3\n", 1)])
def test_a_text_is_read_as_it_was_sent_whatever_stop_string_was_drawn(engine, result, branches):
    def agent(endpoint, problem):
        with client_of(endpoint) as client:
            complete = functools.partial(client.completions.create, model="", stop="\nSeen:")
            complete(prompt="Q: " + complete(prompt="Q: ").choices[0].text + result)

    with saying(engine, lambda _: "add\nSeen: 4"):
        (episode,) = play(engine, agent, LONG)
    assert engine.tokenizer.decode(turns(episode)[1][0]) == f"Q: add{result}"
    assert len(episode.branches) == branches


def test_a_tool_call_that_the_agent_was_not_given_is_not_in_its_next_context(engine):
    def agent(endpoint, problem):
        message = ask(endpoint, tools=TOOLS, parallel_tool_calls=False).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
        ask(endpoint, [*ASK, message, result], tools=TOOLS)

    with saying(engine, lambda _: CALL + '<tool_call>{"name": "mul"}</tool_call>'):
        (episode,) = play(engine, agent, LONG)
    (_, said), (context, _) = (map(engine.tokenizer.decode, turn) for turn in turns(episode))
    assert (said.count("</tool_call>"), context.count("</tool_call>")) == (2, 1)


def test_the_calls_limits_are_honoured_and_its_sampling_gives_way_with_one_warning(engine):
    def agent(endpoint, problem):
        ask(endpoint, max_tokens=9, temperature=0, seed=1, presence_penalty=1)

    endless = SamplingParams(n=3, max_tokens=4, seed=0, ignore_eos=True)
    with pytest.warns(RuntimeWarning, match="presence_penalty, seed, temperature gave way") as warned:
        episodes = play(engine, agent, endless)
    assert len(warned) == 1
    assert [len(ids) for ids in {tuple(turns(episode)[0][1]) for episode in episodes}] == [9] * 3
    with saying(engine, lambda _: "one. two"), warnings.catch_warnings(action="error"):
        (stopped,) = play(engine, lambda endpoint, _: ask(endpoint, stop=".", temperature=1) and 1)
        (cut_off,) = play(engine, lambda endpoint, _: ask(endpoint) and 1)
    assert [(len(e.logprobs), e.terminated) for e in (stopped, cut_off)] == [(4, True), (6, False)]


def test_a_retry_is_no_second_turn_but_asking_again_is(engine, monkeypatch):
    replies, held, step = [], threading.Event(), engine.step
    monkeypatch.setattr(engine, "step", lambda: time.sleep(0.002) or {} if held.is_set() else step())

    def agent(endpoint, problem):
        def send(request):  # the first answer is never drawn, and the second is lost on its way
            tries = int(request.headers["x-stainless-retry-count"])
            (held.clear if tries else held.set)()
            request.extensions["timeout"] = {"read": 120 if tries else 0.2}
            response = deliver(request)
            if tries == 1:
                replies.append(openai.types.chat.ChatCompletion(**json.loads(response.read())))
                response.status_code, response.headers = 502, type(response.headers)({"retry-after-ms": "1"})
            return response

        with client_of(endpoint, max_retries=2) as client:
            transport = client._client._transport
            deliver, transport.handle_request = transport.handle_request, send
            replies.append(client.chat.completions.create(model="any", messages=ASK, extra_body=IDS))
        replies.append(ask(endpoint))

    (episode,) = play(engine, agent)
    lost, first, second = seen(replies)
    assert lost == first != second
    assert turns(episode) == [first, second]


def test_a_stream_counts_as_far_as_it_was_sent(engine, monkeypatch):
    monkeypatch.setattr(batcher, "STREAM_SECONDS", 0)
    step, steps = engine.step, threading.Semaphore(2)
    monkeypatch.setattr(engine, "step", lambda: step() if steps.acquire(timeout=0.002) else {})

    def agent(endpoint, problem):
        text = ""
        with client_of(endpoint) as client:
            for chunk in client.chat.completions.create(model="", messages=ASK, stream=True):
                if (text := text + (chunk.choices[0].delta.content or "")) == "th":
                    return 1

    with saying(engine, lambda _: "the other"):
        (episode,) = play(engine, agent, LONG)
    assert turns(episode)[0][1] == spelt(engine.tokenizer, "th")
    assert step() == {}


def test_episodes_do_not_depend_on_timing_nor_on_how_the_batch_is_split(engine):
    def plain(endpoint, problem):
        return len(ask(endpoint, ASK + then(ask(endpoint))).choices[0].message.content)

    async def in_a_loop(endpoint, problem):
        async with client_of(endpoint, openai.AsyncOpenAI) as client:
            create = functools.partial(client.chat.completions.create, model="")
            return len(
                (await create(messages=ASK + then(await create(messages=ASK)))).choices[0].message.content
            )

    params = SamplingParams(n=2, max_tokens=6, seed=3)
    whole = play(engine, plain, params, problems=2)
    assert [episode.group for episode in whole] == [0, 0, 1, 1]
    assert len({tuple(episode.token_ids) for episode in whole}) == 4
    others = play(engine, in_a_loop, params, workers=1) + play(engine, in_a_loop, from_episode(params, 2))
    assert [(turns(e), e.reward) for e in others] == [(turns(e), e.reward) for e in whole]


def test_each_episode_has_its_own_endpoint_and_key_while_it_lasts(engine):
    endpoints = []

    def agent(endpoint, problem):
        endpoints.append(endpoint)
        until(lambda: len(endpoints) == 2)
        with pytest.raises(openai.AuthenticationError):
            client_of(endpoint, api_key=next(e for e in endpoints if e is not endpoint).api_key).models.list()
        return ask(endpoint) and client_of(endpoint).models.list().data[0].id == endpoint.model

    player = AgentPlayer(engine, agent, Limits())
    assert [episode.reward for episode in player([Problem("?")] * 2, PARAMS)] == [1, 1]
    assert endpoints[0].base_url != endpoints[1].base_url
    with pytest.raises(openai.AuthenticationError):
        ask(endpoints[0])


def test_an_agent_that_fails_loses_only_its_episode(engine):
    def spin():
        while True:
            pass

    faults = {
        "ZeroDivisionError": lambda endpoint: ask(endpoint) and 1 / 0,
        "SystemExit": lambda _: exit(1),
        "a finite number or None, not 'good'": lambda endpoint: ask(endpoint) and "good",
        "a finite number or None, not nan": lambda endpoint: ask(endpoint) and float("nan"),
        "got no reply": lambda _: 1.0,
        "--max-turns": lambda endpoint: [ask(endpoint) for _ in range(3)],
        "maximum context length": lambda endpoint: ask(endpoint, [{"role": "user", "content": "x" * 1024}]),
    }
    acts = [*faults.values(), lambda endpoint: ask(endpoint) and 1.0]
    player = AgentPlayer(engine, lambda endpoint, problem: acts[problem.seed](endpoint), Limits(2, 120))
    with pytest.warns(RuntimeWarning, match="an episode was lost"):
        (*lost, kept), metrics = Collector(engine, player=player).collect(
            [Problem("", seed=i) for i in range(8)], PARAMS
        )
    assert [(e.reward, cause in e.info["error"]) for e, cause in zip(lost, faults, strict=True)] == [
        (None, True)
    ] * 7
    assert (kept.reward, metrics["lost_episodes"], metrics["turns"]) == (1.0, 7, 1)
    for hang in (spin, functools.partial(asyncio.sleep, 1000)):
        (episode,) = play(engine, lambda *_, hang=hang: hang(), timeout=0.05)
        assert "--env-timeout" in episode.info["error"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_waiting_for_the_engine_is_no_hang_and_a_blocked_loop_costs_one_episode(engine, monkeypatch):
    step, release, blocks, hours = engine.step, threading.Event(), [], []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(hours))
    for module in (agents, calling):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(agents, "BLOCKED_SECONDS", 0.01)
    monkeypatch.setattr(engine, "step", lambda: hours.append(1) or step())

    async def agent(endpoint, problem):
        if problem.columns["number"] == 0:
            hours.extend([] if blocks else [1])
            blocks.append(1)
            release.wait()
        await asyncio.to_thread(until, lambda: len(blocks) == 2)
        return await asyncio.to_thread(ask, endpoint) and 1

    try:
        with pytest.warns(RuntimeWarning, match="blocked the event loop"):
            blocker, other = play(engine, agent, SamplingParams(max_tokens=6, ignore_eos=True), problems=2)
    finally:
        release.set()
    assert "--env-timeout" in blocker.info["error"]
    assert (other.reward, len(other.logprobs)) == (1, 6)


def test_a_proxy_in_the_environment_is_not_used_for_the_endpoint(engine, monkeypatch):
    monkeypatch.setattr(
        os, "environ", os.environ | {"http_proxy": "http://127.0.0.1:1", "no_proxy": "a.example"}
    )
    assert play(engine, lambda *_: 1)
    assert os.environ["no_proxy"] == "a.example,127.0.0.1"


@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_of_the_openai_agents_sdk_is_one_sequence(engine, streamed):
    sdk = pytest.importorskip("agents")
    sdk.set_tracing_disabled(True)
    sdk.set_trace_processors([])

    @sdk.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    async def agent(endpoint, problem):
        async with client_of(endpoint, openai.AsyncOpenAI) as client:
            model = sdk.OpenAIChatCompletionsModel(endpoint.model, client)
            adder = sdk.Agent("adder", instructions="Add.", tools=[add], model=model)
            if not streamed:
                return float((await sdk.Runner.run(adder, "1 + 2?")).final_output)
            result = sdk.Runner.run_streamed(adder, "1 + 2?")
            assert [event async for event in result.stream_events()]
            return float(result.final_output)

    first = CALL.replace("<tool_call>", "Let me see. <tool_call>").replace("1.0", "1")
    with saying(engine, lambda prompt: prompt.partition("<start>tool\n")[2][:1] or first):
        (episode,) = play(engine, agent, LONG)
    assert [ids[:-1] for _, ids in turns(episode)] == [spelt(engine.tokenizer, text) for text in (first, "3")]
    assert (episode.branches, episode.reward) == ((), 3)
