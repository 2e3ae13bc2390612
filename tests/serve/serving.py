"""A tiny engine that can be told what to say, and a server around it."""

import contextlib
import threading
import time

import openai
import tiny

from fastrl import Engine
from fastrl.serve import Server

# Like Qwen3's: calls are JSON in tags, and reasoning is shown only since the user last spoke.
TEMPLATE = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}<start>tools\n{% for t in tools %}{{ t.function.name }} {% endfor %}"
    "<tool_call><end>\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index0 > ns.asked %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n"
    "{{ '<think>\n' if think is defined and think }}{% endif %}"
)
NUMBERS = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in ("add", "mul")]
ASK = [{"role": "user", "content": "the other one, then"}]


def make_engine(**options):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    return Engine(tiny.model(max_position_embeddings=1024), tokenizer, **options)


def spelt(tokenizer, text):
    """A token for each byte, which is not how the tokenizer would write it."""
    return [token for character in text for token in tokenizer.encode(character)]


@contextlib.contextmanager
def saying(engine, script):
    """Every reply is `script(prompt text)` and the end of the turn, whatever the model would have drawn."""
    core, tokenizer, replies = engine._core, engine.tokenizer, {}
    step = core.step

    def token(sample):
        if sample not in replies:
            text = script(tokenizer.decode(sample.tokens[: sample.prompt_length]))
            replies[sample] = [*spelt(tokenizer, text), tiny.EOS]
        return replies[sample][len(sample.tokens) - sample.prompt_length]

    core.step = lambda: [(sample, token(sample), *rest) for sample, _, *rest in step()]
    try:
        yield
    finally:
        del core.step


@contextlib.contextmanager
def running(server):
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


@contextlib.contextmanager
def served(engine, **options):
    with Server(engine, "tiny", **options) as server, running(server):
        yield server


def client_of(endpoint, kind=openai.OpenAI, **options):
    return kind(**{"base_url": endpoint.base_url, "api_key": endpoint.api_key, "max_retries": 0} | options)


def until(condition):
    deadline = time.monotonic() + 120  # only a hang takes so long
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
