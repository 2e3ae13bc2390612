import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.chat.calls import MAX_CALLS, Call, Malformed, parse_calls
from fastrl.envs.tools import Toolbox, calculator

fuzz = settings(max_examples=50, derandomize=True, deadline=None)
CALL = '{"name": "f", "arguments": {"x": 1}}'
PIECES = ["<tool_call>", "</tool_call>", "```json", '"name":', '"arguments":', '"function":', '"calculator"']
PIECES += ['{"name":', '"expression":', "\\ud800", "NaN", "null", *'{}[]",:\\\n 1é']
noise = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
pieces = st.sampled_from(PIECES)
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | pieces,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(pieces, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "text",
    [
        f"Let me see.\n<tool_call>\n{CALL}\n</tool_call> and {{more}}",
        f"<tool_call>{CALL}",
        f"<tool_call>[{CALL}]</tool_call>",
        f"<tool_call>```json\n{CALL}\n```</tool_call>",
        '<|python_tag|>{"name": "f", "parameters": {"x": 1}}',
        '{"arguments": "{\\"x\\": 1}", "name": "f"}',
        f'{{"type": "function", "function": {CALL}}}',
        f'A 5" nail, {{ and \\boxed{{2}}:\n```json\n{CALL}\n```',
        f"[TOOL_CALLS][{CALL}]",
    ],
)
def test_forms(text):
    assert parse_calls(text) == [Call("f", {"x": 1})]


@pytest.mark.parametrize(
    "text",
    ["", "So \\boxed{42}.", '{"name": "Ada", "age": 3}', '{"answer": 1}', "a {set}", '{"name": "Ada'],
)
def test_what_is_no_call(text):
    assert parse_calls(text) == []


@pytest.mark.parametrize(
    "body",
    [
        "",
        "f(1)",
        "[]",
        "[1]",
        "{'name': 'f'}",
        '{"name": 1}',
        '{"name": "f", "arguments": {"expr": "2+',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
        pytest.param('{"name": "f", "arguments": {"x": ' + "9" * 5000 + "}}", id="long number"),
        pytest.param('{"name": "f", "arguments": "' + "[" * 5000 + '"}', id="deep string"),
        pytest.param("[" * 5000 + "]" * 5000, id="deep"),
    ],
)
def test_a_malformed_call_does_not_take_the_next_with_it(body):
    first, second = parse_calls(f"<tool_call>{body}</tool_call><tool_call>{CALL}</tool_call>")
    assert isinstance(first, Malformed)
    assert second == Call("f", {"x": 1})


def test_line_breaks_in_a_string_and_absent_arguments():
    text = '<tool_call>{"name": "f", "arguments": {"x": "a\nb"}}\n{"name": "g"}'
    assert parse_calls(text) == [Call("f", {"x": "a\nb"}), Call("g", {})]


@pytest.mark.parametrize(
    "unit", ["<tool_call>", '<tool_call>{"', '{"name":', '{"id": 1}', '{"name":"\\', "{ ", CALL]
)
def test_a_model_that_repeats_itself(unit):
    """At this length a quadratic parser would not finish."""
    assert len(parse_calls(unit * (200_000 // len(unit)))) <= MAX_CALLS + 1


@fuzz
@given(
    st.lists(st.dictionaries(pieces, values, max_size=2), max_size=3),
    st.booleans(),
    st.sampled_from([None, 2]),
)
def test_what_json_writes_is_read_back(arguments, tagged, indent):
    written = [json.dumps({"name": "f", "arguments": one}, indent=indent) for one in arguments]
    text = " then ".join(f"<tool_call>{one}</tool_call>" if tagged else one for one in written)
    assert parse_calls(text) == [Call("f", one) for one in arguments]


@fuzz
@given(noise, st.integers(0, 70), st.integers(0, 5))
def test_any_damage_gives_observations(junk, start, length):
    text = '<tool_call>{"name": "calculator", "arguments": {"expression": "1+1"}}'
    for damaged in (junk, text[:start] + junk + text[start + length :]):
        for result in Toolbox([calculator]).run(damaged):
            assert result.ok != result.content.startswith("Error: ")
            (result.name + result.content).encode()
