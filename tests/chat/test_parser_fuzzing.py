"""Whatever a model writes, reading it gives a reply, in linear time, and never a call that was cut short."""

import json
import random
import re

import chat_families as families
import pytest
import tiny

from fastrl.chat import Call, ChatFormat, Malformed, parse_calls
from fastrl.chat.calls import MAX_CALLS

# One for each way of writing calls or reasoning.
SYNTAXES = "qwen3 qwen3_5_think glm4moe llama3_1 mistral_v3 mistral_medium_3_5 deepseekv3 deepseekv4_1_flash"
SYNTAXES += " gemma4 gptoss inkling lfm2_2_5 muse_spark olmo3_instruct"
ARGUMENTS = {"count": 120, "more": {"a": [1.5, None]}, "text": "x <b> y"}
TYPES = {"count": "integer", "more": "object", "text": "string"}
SCHEMA = {"type": "object", "properties": {k: {"type": t, "description": k} for k, t in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": SCHEMA}}]
USER = {"role": "user", "content": "Hi"}
CALLING = {"role": "assistant", "tool_calls": [{"name": "run", "arguments": ARGUMENTS}]}
NOISE = [*"{}[]()<>\"',:=\\\n \0\ud800", "\\ud800", "\\u12", "\\x", "9" * 5000, "1e999", "[" * 99, "</think>"]


@families.needs_trl
@pytest.mark.parametrize("name", SYNTAXES.split())
def test_replies_that_are_cut_off_damaged_or_endless(name):
    chat, rng = ChatFormat.of(families.tokenizer(name)), random.Random(name)
    prompt, text, *_ = chat.write([USER], CALLING | {"reasoning_content": "Hm."}, TOOLS)

    def calls(reply):
        found = chat.parse(reply, prompt, TOOLS).calls
        assert len(found) <= MAX_CALLS + 1
        return [call for call in found if not isinstance(call, Malformed)]

    assert calls(text) == [Call("run", ARGUMENTS)]
    for end in range(len(text)):
        assert calls(text[:end]) in ([], [Call("run", ARGUMENTS)]), text[:end]

    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", text, re.DOTALL)
    for _ in range(150):
        damaged = [*pieces]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 2)] = [rng.choice(rng.choice([pieces, NOISE, [""]]))]
        for call in calls("".join(damaged)):
            assert isinstance(call.name, str)
            json.dumps(call.arguments, allow_nan=False)  # a server must be able to send it

    for _ in range(8):  # at this length a quadratic parser would not finish
        start = rng.randrange(len(pieces))
        unit = rng.choice([" ", "".join(pieces[start : start + rng.randint(1, 9)])])
        calls("".join(pieces[:start]) + unit * (40_000 // len(unit)))


def test_any_messages_are_rendered_or_refused():
    chat, rng = ChatFormat(tiny.tokenizer()), random.Random(0)
    keys = ["content", "tool_calls", "function_call", "reasoning_content", "thinking", "name", "tool_call_id"]

    def value(depth=0):
        if depth < 3 and rng.random() < 0.3:
            return [value(depth + 1) for _ in range(rng.randrange(3))]
        if depth < 3 and rng.random() < 0.4:
            names = rng.sample(["type", "text", "function", "name", "arguments", "id"], 3)
            return {name: value(depth + 1) for name in names}
        return rng.choice([None, "", "a", "text", "thinking", "<think>", "</think>", "{}", "\ud800", 0, 1.5])

    rendered = 0
    for _ in range(400):
        roles = rng.choices(["system", "user", "assistant", "assistant", "tool"], k=rng.randrange(4))
        messages = [{"role": role, "content": "a", rng.choice(keys): value()} for role in roles]
        try:
            ids = chat.problem_ids(messages, rng.choice([None, "Be brief."]), rng.choice([(), TOOLS]))
        except ValueError as error:
            assert re.match(r"message \d |the chat template ", str(error))  # noqa: PT017
        else:
            rendered += bool(ids)
    assert rendered > 100


@pytest.mark.parametrize("number", ["1e999", "-1e999"])
def test_a_number_that_json_cannot_hold_is_no_argument(number):
    for text in ('<tool_call>{"name": "f", "arguments": {"x": %s}}', "<|tool_call_start|>[f(x=%s)]"):
        assert isinstance(parse_calls(text % number)[0], Malformed)
