"""The chat layer as runs meet it: in episodes, in settings, and in the model that is saved."""

import json
from dataclasses import replace

import chat_families as families
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastrl import Engine, SamplingParams
from fastrl.chat import Call, ChatFormat, configure
from fastrl.envs import ChatEnv, Tools, TurnLimit
from fastrl.rollout import collect
from fastrl.rollout.collector import Collector
from fastrl.train import SftConfig, TrainConfig, sft, train
from fastrl.types import Problem

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "6*7"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
# Its calls are in a syntax of its own.
ODD = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<start>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "@{{ c.function.name }} {{ c.function.arguments | tojson }};"
    "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


class Asks:
    def reset(self):
        return "Hi", {}

    def step(self, action):
        return "", 0, True, False, {}


def with_calculator():
    return ChatEnv(Asks()).append_transform(Tools("calculator")).append_transform(TurnLimit(2))


def with_template(source):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = source
    return tokenizer


def saying(tokenizer, ids):
    """An engine that samples these ids, and has their text without special tokens as ever."""
    engine = Engine(tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096), tokenizer)
    text, step = tokenizer.decode(ids[:-1], skip_special_tokens=True), engine.step
    said = {"token_ids": ids, "logprobs": [0.0] * len(ids), "text": text, "finish_reason": "stop"}
    engine.step = lambda: {key: [replace(one, **said) for one in done] for key, done in step().items()}
    return engine


def results(engine):
    (episode,) = collect(engine, with_calculator, [0], SamplingParams(max_tokens=1))
    return [message["content"] for message in episode.info["completion"] if message["role"] == "tool"]


@families.needs_trl
@pytest.mark.parametrize("name", ["mistral_medium_3_5", "gptoss", "gemma4", "deepseekv3", "lfm2_2_5"])
def test_a_call_that_is_spelt_with_special_tokens_is_run(name):
    chat = ChatFormat.of(tokenizer := families.tokenizer(name))
    reply = CALLING | {"reasoning_content": "Hm."} if name == "deepseekv3" else CALLING  # it always reasons
    written = chat.for_environments.write([USER], reply, with_calculator().tools)
    assert results(saying(tokenizer, chat.encode(written.text, follows=True) + written.end)) == ["42", "42"]


@families.needs_trl
def test_a_call_in_reasoning_that_the_prompt_opened_is_not_run():
    tokenizer, call = families.tokenizer("qwen3_thinking_2507"), str(Call(**CALL["function"]))
    for text, expected in ((call, []), (f"Hm.</think>{call}", ["42", "42"])):
        assert results(saying(tokenizer, tokenizer.encode(f"{text}<|im_end|>")[1:])) == expected


def test_a_run_says_before_it_samples_that_calls_cannot_be_read(tmp_path, monkeypatch):
    tiny.model(max_position_embeddings=1024).save_pretrained(tmp_path / "model")
    with_template(ODD).save_pretrained(tmp_path / "model")
    prompts = []

    def submit(engine, ids, params):
        prompts.append(engine.tokenizer.decode(ids))
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "submit", submit)
    config = TrainConfig(model=tmp_path / "model", out=tmp_path / "run", eval_size=0)
    with (
        pytest.warns(RuntimeWarning, match="'@NAME .* cannot be read back"),
        pytest.raises(KeyboardInterrupt),
    ):
        train(config, env=with_calculator, quiet=True)
    assert 'write <tool_call>{"name": NAME' in prompts[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_tokenizers_response_template_reads_a_syntax_that_is_unknown_here():
    tokenizer = with_template(ODD)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"@(?P<name>\w+) ", "close": ";", "content": "json", "repeats": True}
    tokenizer.response_template = {
        "start_anchor": "<start>assistant\n",
        "fields": {"tool_calls": calls | {"transform": call}, "content": {"close": "<end>"}},
    }
    assert (
        results(saying(tokenizer, tokenizer.encode('@calculator {"expression": "6*7"};<end>'))) == ["42"] * 2
    )


def test_a_base_model_gets_a_template_and_then_stops_under_plain_transformers(tmp_path):
    tokenizer = with_template(None)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(tmp_path / "base")
    tiny.model(eos_token_id=0).save_pretrained(tmp_path / "base")
    (tmp_path / "chat.jinja").write_text("{{ greeting }}" + tiny.CHAT_TEMPLATE)
    settings = {"chat_template_file": tmp_path / "chat.jinja", "chat_template_kwargs": {"greeting": "Oh"}}
    settings |= {"steps": 25, "learning_rate": 0.01, "eval_size": 0, "out": tmp_path / "run"}
    sft(SftConfig(model=tmp_path / "base", data=[{"messages": [USER, REPLY]}], **settings), quiet=True)

    saved = tmp_path / "run/model"
    tokenizer, model = AutoTokenizer.from_pretrained(saved), AutoModelForCausalLM.from_pretrained(saved)
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True, greeting="Oh")["input_ids"]
    output = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(output[0, len(prompt) :]) == "Yes<end>"
    assert json.loads((saved / "generation_config.json").read_text())["eos_token_id"] == [0, tiny.EOS]
    assert Collector(Engine.from_pretrained(saved)).encode(Problem("Hi")) == prompt


def test_a_template_or_a_variable_that_cannot_work_is_named(tmp_path):
    file = tmp_path / "chat.jinja"
    with pytest.raises(ValueError, match=r"chat\.jinja' cannot be read"):
        configure(tiny.tokenizer(), file)
    for source, cause in (("{% for %}", "rejects these messages"), ("chatml", "does not show the user's")):
        file.write_text(source)
        with pytest.raises(ValueError, match=rf"chat\.jinja'.* {cause}"):
            configure(tiny.tokenizer(), file)
    with pytest.raises(ValueError, match="cannot set 'tokenize'"):
        configure(tiny.tokenizer(), options={"tokenize": True})
    with pytest.warns(RuntimeWarning, match="'enable_thinking', which the chat template does not use"):
        configure(tiny.tokenizer(), options={"enable_thinking": False})


def test_calls_are_learnt_in_the_form_that_a_template_only_asks_for():
    asks = "{% if tools %}{{ tools | tojson }} Write <|tool_call|> and a JSON list.{% endif %}"
    written = ChatFormat(with_template(asks + tiny.CHAT_TEMPLATE)).write(
        [USER], CALLING, with_calculator().tools
    )
    assert written.text == '<|tool_call|>[{"name": "calculator", "arguments": {"expression": "6*7"}}]'


def test_a_formatted_prompt_is_sent_as_it_stands_unless_it_has_its_answer():
    chat = ChatFormat(tokenizer := tiny.tokenizer())
    for messages in ([USER], [USER, REPLY, USER]):
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(chat.problem_ids(asked + "Well,")) == asked + "Well,"
        with pytest.raises(ValueError, match="ends with the assistant's whole reply"):
            chat.problem_ids(asked + "Yes<end>\n")


def test_a_reply_that_spells_the_end_of_its_turn_ends_once():
    chat, spelt = ChatFormat(tiny.tokenizer()), REPLY | {"content": "Yes<end>\n"}
    assert chat.write([USER, spelt, USER], spelt) == chat.write([USER, REPLY, USER], REPLY)


def test_what_a_template_cannot_show_is_named():
    chat = ChatFormat(with_template(ODD.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")))
    refused = {
        "the field 'function_calls'": REPLY | {"function_calls": "f(x=1)"},
        "the type 'image'": USER | {"content": [{"type": "image"}]},
        "only one of a message's 'tool_calls'": CALLING | {"tool_calls": [CALL, CALL]},
    }
    for cause, message in refused.items():
        with pytest.raises(ValueError, match=cause):
            chat.render([USER, message, USER])
    with pytest.warns(RuntimeWarning, match="does not show the field 'mood'"):
        chat.render([USER | {"mood": "glad", "notes": []}])
    assert "glad" in ChatFormat(with_template("{{ messages[0].mood }}")).render([USER | {"mood": "glad"}])
    with pytest.raises(ValueError, match="the role 'critic'"):
        ChatFormat(with_template("{{ (messages | last).content }}")).render([USER | {"role": "critic"}, USER])
