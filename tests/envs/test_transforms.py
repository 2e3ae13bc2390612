import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

from fastrl.envs import (
    ChatEnv,
    DropThinking,
    KLPenalty,
    Partner,
    Reward,
    SlidingWindow,
    Tools,
    TurnLimit,
    make,
)
from fastrl.envs.tools import tool
from fastrl.types import Action, Problem


def call(name="calculator", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def said(messages):
    return [message["content"] for message in messages]


def chat_with(*transforms, env=None, **options):
    chat = ChatEnv(env, **options)
    for transform in transforms:
        chat.append_transform(transform)
    chat.reset(0)
    return chat


def test_tool_turns_bypass_the_environment_until_the_calls_run_out():
    game = make("guess-number", low=100, high=200)
    chat = chat_with(Tools("calculator", max_calls=3, reward=0.25), env=game)
    context, reward, *_ = chat.step(call(expression="6*7") + call(expression="1/0"))
    assert (said(context)[-2:], reward) == (["42", "Error: division by zero"], 0.25)
    context, *_, info = chat.step("<tool_call>{oops")
    assert (context[-1]["role"], game.guesses) == ("tool", [])
    assert info == {"success": False, "metrics": {"tool_calls": 3, "tool_errors": 2}}
    chat.step(call(expression="7"))
    assert game.guesses == [7]
    chat.reset(0)
    assert chat.step(f"<think>{call(expression='1')}</think>5")[4]["metrics"]["tool_calls"] == 0


def test_tools_can_be_added_to_an_environment_that_has_some():
    chat = chat_with(Tools("calculator", tool(lambda: "pong", name="ping")), env=make("math-tools"))
    context, *_, info = chat.step(call("ping") + call(expression="1+1"))
    assert (said(context)[-2:], info["metrics"]["tool_calls"]) == (["pong", "2"], 2)
    assert [schema["function"]["name"] for schema in chat.tools] == ["calculator", "ping"]


def test_each_episode_gets_fresh_tools_and_releases_them():
    released = []

    class Tally:
        @contextlib.contextmanager
        def episode(self):
            counter = itertools.count(1)
            yield [tool(lambda: next(counter), name="count")]
            released.append(counter)

    chat = chat_with(Tools(Tally()), env=make("nim"))
    assert [said(chat.step(call("count"))[0])[-1] for _ in range(2)] == ["1", "2"]
    chat.reset()
    assert said(chat.step(call("count"))[0])[-1] == "1"
    chat.close()
    assert len(released) == 2


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_limits_and_rewards_see_tool_turns_in_any_order(order):
    parts = [Tools("calculator"), TurnLimit(2), Reward(lambda _: 1), Reward(len, at_end=True, weight=10)]
    chat = chat_with(*(parts[index] for index in order), env=make("guess-number"))
    steps = [chat.step(call(expression="1"))[1:4] for _ in range(2)]
    assert steps == [(1, False, False), (41, False, True)]


def test_a_win_on_the_last_turn_is_not_truncated():
    chat = chat_with(TurnLimit(1), env=make("guess-number"))
    assert chat.step(str(chat.env.target))[1:4] == (1, True, False)


def test_a_reward_may_be_async_abstain_and_read_the_problem():
    async def match(messages, problem):
        return {problem.columns["answer"]: 1, "bad": float("inf")}.get(messages[-1]["content"])

    chat = ChatEnv().append_transform(Reward(match))
    chat.reset(0, Problem("q", {"answer": "a"}))
    assert [chat.step(text)[1] for text in "ab"] == [1, 0]
    with pytest.raises(ValueError, match="match returned the reward inf"):
        chat.step("bad")


def test_a_scripted_partner_opens_and_ends_when_its_lines_run_out():
    chat = chat_with(Partner(["one", "two"]))
    assert not chat.step("a")[2]
    context, _, terminated, *_ = chat.step("b")
    assert (said(context), terminated) == (["one", "a", "two", "b"], True)


def test_a_model_partner_sees_its_own_side():
    views, seeds = [], []

    def sampler(prompt, seed=None):
        views.append([(message["role"], message["content"]) for message in prompt])
        seeds.append(seed)
        return "<think>hm</think>hello" if len(prompt) < 3 else "bye [end]"

    for _ in range(2):
        chat = chat_with(
            Partner(sampler, "You buy.", stop="[end]"), Tools("calculator"), system_prompt="Sell."
        )
        chat.step(call(expression="1"))
        context, _, terminated, *_ = chat.step("<think>secret</think>hi")
    assert views[1][0] == ("system", "You buy.")
    assert views[1][2:] == [("assistant", "hello"), ("user", "hi")]
    assert (said(context)[-1], terminated) == ("bye [end]", True)
    assert seeds[:2] == seeds[2:] != seeds[:2][::-1]


def test_rewriters_change_the_view_and_not_the_record():
    chat = chat_with(Partner(list("qrstu")), SlidingWindow(2), DropThinking(), system_prompt="S")
    actions = ["1", "<think>x</think>\n2", "opened by the template</think>3<think>cut"]
    contexts = [said(chat.step(action)[0]) for action in actions]
    assert contexts[1:] == [list("Sq1r2s"), list("Sq2s3t")]
    assert said(chat.messages)[2::2] == actions


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_kl_penalty_matches_transformers_from_many_threads(kind, tmp_path):
    reference, folder = tiny.model(kind), tiny.save(tmp_path, kind)

    def play(seed):
        context, tokens = tiny.prompts(3 + seed, 1 + seed, seed=seed)
        chat = chat_with(KLPenalty(folder, 0.5, temperature=0.7), env=make("guess-number"))
        step = chat.step(Action(str(chat.env.target), tokens, [-2.0] * len(tokens), context))
        return context, tokens, step

    with ThreadPoolExecutor(4) as pool:
        played = list(pool.map(play, range(6)))
    for context, tokens, (_, reward, *_, info) in played:
        table = tiny.logprobs(reference, context, tokens, 0.7)
        kl = sum(-2.0 - table[index, token].item() for index, token in enumerate(tokens))
        assert (reward, info["metrics"]["reference_kl"]) == pytest.approx((1 - 0.5 * kl, kl), abs=1e-3)
    assert chat_with(KLPenalty(reference), env=make("guess-number")).step("99")[1] == 0


def test_added_tools_keep_the_settings_that_they_do_not_name():
    own = Tools("calculator", max_calls=1, timeout=0.01, reward=0.5)
    chat = chat_with(own, Tools(tool(lambda: time.sleep(2), name="nap"), reward=0.25), env=make("nim"))
    context, reward, *_ = chat.step(call("nap"))
    assert (said(context)[-1], reward) == ("Error: timed out after 0.01 s", 0.25)
    assert chat.step(call(expression="1"))[4]["metrics"]["tool_calls"] == 1


def test_a_call_in_an_unfinished_thought_is_none():
    chat = chat_with(Tools("calculator"), env=make("nim"))
    assert chat.step(f"<think>Perhaps {call(expression='1')}, or")[4]["metrics"]["tool_calls"] == 0
