"""Chat templates with the habits of the common model families."""

import pytest
import tiny
import torch

from fastrl import Engine, SamplingParams
from fastrl.chat import ChatFormat, Transcript
from fastrl.envs import ChatEnv, Step, Tools, Transform, TurnLimit
from fastrl.rollout import collect

CUE = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
LISTED = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<start>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}" + CUE
)
TEMPLATES = {
    "drops thinking and opens an empty block": LISTED
    + "{% for m in messages %}<start>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n<think>\n\n</think>\n\n{% endif %}",
    "trims and lists tools for the user": "{{ bos_token }}{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.content == 'OPENING' or loop.length == 1 %}"
    + LISTED
    + "{% endif %}{{ m.content | trim }}<end>{% endfor %}"
    + CUE,
    "alternates strictly": STRICT,
    "lists tools but refuses their results": LISTED + STRICT,
    "ignores other roles": LISTED
    + "{% for m in messages if m.role in ['user', 'assistant'] %}<start>{{ m.role }}\n{{ m.content }}<end>"
    "{% endfor %}" + CUE,
}
MODEL = tiny.model(max_position_embeddings=2048)


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


class Replies(Transform):
    """A tool's result, nothing at all, and two users in a row."""

    def on_step(self, chat, action, step):
        tool = [{"role": "tool", "name": "calculator", "content": "RESULT"}]
        users = [{"role": "user", "content": text} for text in ("ONE", "TWO")]
        return Step([tool, [], users, []][chat.turn - 1], 1.0)


class Opens:
    def reset(self):
        return "OPENING", {}

    def step(self, action):
        return "", 0, False, False, {}


@pytest.mark.parametrize("name", TEMPLATES)
@torch.no_grad()
def test_the_policy_sees_everything_and_is_trained_on_what_it_saw(name):
    def env():
        chat = ChatEnv(Opens(), "SYSTEM").append_transform(Tools("calculator"))
        return chat.append_transform(Replies()).append_transform(TurnLimit(4))

    tokenizer = tokenizer_with(TEMPLATES[name])
    (episode,) = collect(Engine(MODEL, tokenizer), env, [0], SamplingParams(max_tokens=3, seed=0))
    assert episode.reward == 4, episode.info
    branches = [(ids, actions) for ids, actions in episode.sequences() if actions]
    seen = tokenizer.decode(branches[-1][0])
    assert all(word in seen for word in ("SYSTEM", "calculator", "OPENING", "RESULT", "ONE", "TWO"))
    assert len(branches) == (4 if "thinking" in name else 1)
    expected = []
    for ids, actions in branches:
        table = tiny.logprobs(MODEL, ids[:1], ids[1:])
        expected += [table[position - 1, ids[position]].item() for position in actions]
    assert episode.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_turn_ends_at_the_templates_token_where_the_config_names_another():
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<pad>"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    engine = Engine(tiny.model(eos_token_id=0), tokenizer)
    episodes = collect(engine, Opens, [0], SamplingParams(n=16, max_tokens=100, seed=0), max_turns=1)
    replies = [[episode.token_ids[position] for position in episode.actions] for episode in episodes]
    assert any(reply[-1] == tiny.EOS for reply in replies)
    assert not any(tiny.EOS in reply[:-1] for reply in replies)


@pytest.mark.parametrize(
    ("template", "text", "sampled", "expected"),
    [
        (tiny.CHAT_TEMPLATE, "a", "a<", "a<<end>\n"),  # the stop string "<"
        (tiny.CHAT_TEMPLATE, "a<", "<pad>a<", "a<<end>\n"),
        (None, "a", "<pad>a\nUser:", "a\nUser: r"),
        (None, "a\n", "<pad>a\n", "a\n\nUser: r"),
    ],
)
def test_the_separator_survives_odd_endings(template, text, sampled, expected):
    tokenizer = tokenizer_with(template)
    transcript, ids = Transcript(ChatFormat(tokenizer)), tokenizer.encode(sampled)
    chat = [{"role": role, "content": c} for role, c in [("user", "q"), ("assistant", text), ("user", "r")]]
    transcript.observe(chat[:1])
    transcript.act(text, ids, [0.0] * len(ids))
    transcript.observe(chat)
    assert expected in tokenizer.decode(transcript.context)
    assert transcript.context.count(tiny.EOS) == (3 if template else 0)
