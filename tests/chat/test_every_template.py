"""Properties of generated conversations under every template that trl ships, which is their oracle."""

import itertools
import json
import os
import random
import re
import warnings

import chat_families as families
import pytest

from fastrl.chat import Call, ChatFormat, Transcript, configure, parse_calls
from fastrl.data.examples import Example, Examples
from fastrl.data.tokens import PolicyTokens

pytestmark = families.needs_trl

TYPES = {"text": "string", "count": "integer", "exact": "boolean", "items": "array", "more": "object"}
PARAMETERS = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
PARAMETERS["items"]["items"] = {"type": "number"}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Finds it.", "parameters": SCHEMA}}
    for name in ("look_up", "run")
]
TEXTS = ["7", "true", "  if x:\n    y = 1", "Zürich 東京", 'a "b" c', "it's", "x < y", "{}", "a\\nb"]
SEED = os.environ.get("FASTRL_TEST_SEED", "")  # for other conversations than the usual
WORD = re.compile(r"w\d+w")


class Writer:
    """Every text that it makes has a word that no other has."""

    def __init__(self, name):
        self.random, self.numbers = random.Random(name + SEED), itertools.count()
        # These templates write a string's backslashes unescaped between quotes, so no reader can tell.
        self.texts = TEXTS[:-1] if name.startswith("lfm2") else TEXTS
        self.most_calls = 1 if name.startswith(("gptoss", "llama3_")) else 2  # more are refused

    def text(self):
        return f"w{next(self.numbers)}w" + self.random.choice(["", " é.", "\n\n- 1 < 2", " {x}"])

    def message(self, role, **fields):
        return {"role": role, "content": self.text(), **fields}

    def call(self):
        values = {"text": self.random.choice(self.texts), "count": -3, "exact": self.random.random() < 0.5}
        values |= {"items": [1, 2.5], "more": {"a": [None, "b"]}}
        arguments = {name: values[name] for name in sorted(values) if self.random.random() < 0.6}
        function = {"name": self.random.choice(["look_up", "run"]), "arguments": arguments}
        return {"id": f"c{next(self.numbers):08}", "type": "function", "function": function}

    def reply(self, reasons, calls=0, speaks=True):
        reply = self.message("assistant") | ({} if speaks else {"content": ""})
        reply |= {"reasoning_content": self.text()} if reasons else {}
        return reply | ({"tool_calls": [self.call() for _ in range(calls)]} if calls else {})

    def results(self, reply):
        calls = reply["tool_calls"]
        return [self.message("tool", name=c["function"]["name"], tool_call_id=c["id"]) for c in calls]

    def conversation(self, tools):
        chance = self.random.random
        chat = [self.message("system")] * (chance() < 0.5)
        for _ in range(2):
            chat.append(self.message("user"))
            if tools:
                chat.append(
                    self.reply(chance() < 0.5, self.random.randint(1, self.most_calls), speaks=chance() < 0.4)
                )
                chat += self.results(chat[-1])
            chat.append(self.reply(chance() < 0.5))
        return chat

    def unruly(self):
        roles = self.random.choices(["system", "developer", "user", "user", "assistant", "tool"], k=6)
        return [*map(self.message, roles), self.message("user", name=self.text()), self.reply(False)]


def words(*things):
    return set(WORD.findall(json.dumps(things).replace("\\n", " ")))


def own(tokenizer, chat, tools=(), **options):
    """The template's own text, or None if it rejects the conversation."""
    chat = [m | ({"thinking": m["reasoning_content"]} if "reasoning_content" in m else {}) for m in chat]
    options |= tokenizer.init_kwargs.get("chat_template_kwargs", {})
    try:
        return tokenizer.apply_chat_template(chat, tools=[*tools] or None, tokenize=False, **options)
    except Exception:
        return None


def trained(tokenizer, chat, tools=()):
    """For each reply: its index, the ids before it in its branch, and its target."""
    first = next(i for i, m in enumerate(chat) if m["role"] == "assistant" and i)
    example = Example("row", chat[:first], [chat[first:]], [0.0], tools)
    (trajectory,) = PolicyTokens(tokenizer, Examples(compared=False), 10**6).encode(example)
    replies = [i for i in range(first, len(chat)) if chat[i]["role"] == "assistant"]
    for index, turn in zip(replies, trajectory.turns, strict=True):
        start = max((start for start in trajectory.branches if start <= turn.start), default=0)
        yield index, trajectory.token_ids[start : turn.start], trajectory.token_ids[turn.start : turn.end]


def calls_of(message):
    return [Call(**call["function"]) for call in message.get("tool_calls", ())]


def check_conversation(name, tokenizer, chat, tools):
    layer, compared = ChatFormat.of(tokenizer), 0
    for index, before, target in trained(tokenizer, chat, tools):
        reply, prompt, said = chat[index], tokenizer.decode(before), tokenizer.decode(target)
        # Exactly the assistant's part is the target, and all that was said before it can be seen.
        assert words(said) == words(reply)
        assert words(prompt) >= words([m["content"] for m in chat[:index] if "tool_calls" not in m])
        assert all(tool["function"]["name"] in prompt for tool in tools)
        assert before[:2].count(tokenizer.bos_token_id) < 2

        # The turn ends at the family's token, and generation stops there and no sooner.
        ends = families.family(name)[1:]
        assert tokenizer.decode(target[-1:]) in (ends if "tool_calls" in reply else ends[:1])
        assert [token for token in target if token in layer.stop_ids] == target[-1:]

        # It reads back.
        read = layer.parse(target, prompt, tools)
        assert read.calls == calls_of(reply)
        if read.calls and not read.content:  # content that the template has no place for is reasoning
            assert words(read.reasoning) == words(reply)
        else:
            assert read.content.strip() == reply["content"]
            assert (read.reasoning or "").strip() == reply.get("reasoning_content", "")

        # Where the template can show the conversation as it stands, the text is its own.
        whole, cue = own(tokenizer, chat[: index + 1], tools), None
        reasoned = any("reasoning_content" in m for m in chat[:index])
        folded = reasoned and not re.search(r"[.'\"](?:reasoning_content|thinking)", tokenizer.chat_template)
        if whole and not folded and shows(whole, chat[: index + 1], tools):
            cue = own(tokenizer, chat[:index], tools, add_generation_prompt=True)
        if cue and words(cue) <= words(whole) and not any(speaks_and_calls(m) for m in chat[: index + 1]):
            body = tokenizer.decode(target[:-1])
            assert (whole + tokenizer.decode(target[-1:])).startswith(prompt + said) or (
                prompt == cue and body in whole  # the template rewrites earlier turns once this one is there
            )
            assert prompt == cue or not whole.startswith(cue)
            compared += 1
    return compared


def shows(text, chat, tools):
    names = [call.name for message in chat for call in calls_of(message)]
    listed = not tools or "Finds it." in text
    counted = all(text.count(name) > names.count(name) for name in names)
    return listed and counted and words(text) >= words([m["content"] for m in chat], chat[-1])


def speaks_and_calls(message):
    return message["content"] and "tool_calls" in message


def check_episode(tokenizer, writer):
    """The policy says what the template would write. Each context is then the rendered conversation."""
    layer = ChatFormat.of(tokenizer).for_environments
    transcript, chat, texts = Transcript(layer), [writer.message("user")], []
    for reply in (writer.reply(True, 1, speaks=False), writer.reply(True), writer.reply(True)):
        transcript.observe(texts or list(chat), TOOLS)
        assert tokenizer.decode(transcript.context) == layer.render(chat, TOOLS)
        written = layer.write(chat, reply, TOOLS)
        if written.unprompted:  # the prompt has closed the reasoning block
            del reply["reasoning_content"]
            written = layer.write(chat, reply, TOOLS)
        if written.unprompted:
            return
        ids = layer.encode(written.text, follows=True) + written.end
        text = layer.said(tokenizer.decode(ids[:-1], skip_special_tokens=True), ids, written.prompt, TOOLS)
        answer = text.rpartition("</think>")[2]
        assert words(answer) == words(reply["content"])
        assert parse_calls(answer, TOOLS) == calls_of(reply)
        transcript.act(text, ids, [0.0] * len(ids))
        following = writer.results(reply) if "tool_calls" in reply else [writer.message("user")]
        texts = [*(texts or chat), {"role": "assistant", "content": text}, *following]
        chat += [reply, *following]


@pytest.mark.parametrize("name", families.NAMES)
def test_the_template_is_the_truth(name):
    tokenizer, writer = families.tokenizer(name), Writer(name)
    layer = ChatFormat.of(tokenizer)
    warnings.filterwarnings("ignore", "fastrl: the chat template (ends a prompt|lists tools)")
    warnings.filterwarnings("error", "fastrl: .*cannot be read back")

    plain = [writer.message("user"), writer.reply(False), writer.message("user"), writer.reply(False)]
    compared = check_conversation(name, tokenizer, plain, ())
    assert compared == 2 or name.startswith(("idefics", "smolvlm", "llava"))  # these take lists of parts
    for tools in ((), TOOLS):
        check_conversation(name, tokenizer, writer.conversation(tools), tools)

    unruly = writer.unruly()
    *_, (_, before, target) = trained(tokenizer, unruly)
    assert words(tokenizer.decode(before + target)) == words(unruly)

    asked, ends = [writer.message("user")], families.family(name)[1]
    for begun in ("Step one: ", "<think>\nFirst,"):
        prompt = layer.render([*asked, {"role": "assistant", "content": begun}])
        assert prompt.endswith(begun.removeprefix("<think>\n"))
        assert prompt.count(ends) == layer.render(asked).count(ends)
        assert (layer.parse("more", prompt).reasoning == "more") == begun.startswith("<think>")
    assert not layer.is_thinking(layer.before_answer(asked))
    assert layer.problem_ids(layer.render(asked))[:2].count(tokenizer.bos_token_id) < 2

    check_episode(tokenizer, writer)

    if "enable_thinking" in tokenizer.chat_template:  # the other way than by default
        thinks = own(tokenizer, asked, add_generation_prompt=True, enable_thinking=True) == layer.render(
            asked
        )
        configure(tokenizer, options={"enable_thinking": not thinks})
        assert ChatFormat.of(tokenizer).render(asked) == own(tokenizer, asked, add_generation_prompt=True)
        check_conversation(name, tokenizer, writer.conversation(TOOLS), TOOLS)
