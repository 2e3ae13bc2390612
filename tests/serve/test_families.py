"""An agent's conversation under the chat templates that trl ships. The replies are the template's own."""

import json
from types import SimpleNamespace

import chat_families as families
import pytest
from serve.serving import ASK, TOOLS

from fastrl.chat import ChatFormat
from fastrl.engine import Completion, SamplingParams
from fastrl.serve.episode import AgentEpisode
from fastrl.serve.prompts import Prompter
from fastrl.serve.requests import ChatRequest
from fastrl.types import Problem

pytestmark = families.needs_trl

DESCRIBED = [tool | {"function": tool["function"] | {"description": "Computes."}} for tool in TOOLS]
ADD = {"name": "add", "arguments": {"a": 1, "b": 2.5}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": ADD}]}
ANSWERING = {"role": "assistant", "content": "It is 3.5 €."}
DEMANDS = {"auto": "auto", "required": "required", "named": {"type": "function", "function": {"name": "add"}}}
# Each has a syntax of its own. Those that write a call anew once its result is there start a branch.
JOINING = [
    "qwen2_5",
    "qwen3_6",
    "llama3_1",
    "gptoss",
    "gemma4",
    "diffusion_gemma",
    "inkling",
    "mistral",
    "lfm2",
]
REWRITING = ["olmo3_instruct"]


def exchanged(episode, chat, messages, reply, demand="auto"):
    """The message that the client gets if the policy says `reply`, and all ids. A stream must agree."""
    body = {"messages": messages, "tools": DESCRIBED, "tool_choice": demand}
    request = ChatRequest.parse(json.dumps(body).encode())
    exchange = episode.begin(request, is_retry=False)
    (prompt,), opening = exchange.job.prompts, exchange.reader(0).opening
    written = chat.write(request.messages, reply | {"reasoning_content": "Hm."}, DESCRIBED)
    if written.unprompted or opening:
        written = chat.write(request.messages, reply, DESCRIBED)
    begun = next(opening[i:] for i in range(len(opening) + 1) if opening[i:] in written.text)
    ids = chat.encode(written.text[written.text.index(begun) + len(begun) :], follows=True) + written.end

    drawn = [
        Completion(ids[:n], [0.0] * n, "", "stop" * (n == len(ids)), prompt) for n in range(1, len(ids) + 1)
    ]
    exchange.job.drawn = exchange.job.sent = drawn[-1:]
    message, stream = exchange.whole(drawn[-1:])["choices"][0]["message"], exchange.stream()
    deltas = [chunk["choices"][0]["delta"] for so_far in drawn for chunk in stream.chunks([so_far])]
    for name in ("content", "reasoning"):
        assert "".join(delta.get(name, "") for delta in deltas) == (message.get(name) or "")
    assert (message["content"] or "") == reply["content"]
    assert sum(bool(delta.get("content")) for delta in deltas) >= len(reply["content"].split())
    return message, prompt + ids


@pytest.mark.parametrize("demand", DEMANDS)
@pytest.mark.parametrize("name", JOINING + REWRITING)
def test_a_call_and_its_result_join_unless_the_template_rewrites_the_call(name, demand):
    tokenizer = families.tokenizer(name)
    engine = SimpleNamespace(tokenizer=tokenizer, longest_prompt=lambda _: 1 << 16)
    episode = AgentEpisode(Prompter(engine), Problem(ASK), SamplingParams(seed=0), max_turns=2)
    chat = ChatFormat.of(tokenizer)

    message, first = exchanged(episode, chat, ASK, CALLING, DEMANDS[demand])
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == tuple(ADD.values())
    messages = [*ASK, message, {"role": "tool", "tool_call_id": call["id"], "content": "3.5"}]
    _, second = exchanged(episode, chat, messages, ANSWERING)

    assert episode.trajectory(0, 1.0, None, 0).token_ids == first * (name in REWRITING) + second
