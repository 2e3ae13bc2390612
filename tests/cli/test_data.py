"""`fastrl data` shows what the commands that train would use."""

import json
import shutil
from pathlib import Path

import pytest

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
ASKED = "<start>user\nHi<end>\n<start>assistant\n"


def write(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def data(fastrl, model, tmp_path):
    shutil.copytree(model, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    return lambda flags="": fastrl(f"data rows.jsonl --model light {flags}")


def test_demonstrations_with_their_targets_and_what_is_left_out(data):
    chats = [[USER, REPLY | {"weight": 0}, USER, REPLY], [USER], [USER, REPLY | {"content": "x" * 99}]]
    write(*({"messages": chat, "system": "Be brief."} for chat in chats))
    result = data("--max-length 90")
    assert result.status == 0
    assert f"<start>system\nBe brief.<end>\n{ASKED}Hello<end>\n{ASKED}⟦Hello<end>⟧\n" in result.out
    assert "1 usable by fastrl sft" in result.out
    assert "columns: system: system; conversation: messages" in result.out
    assert "tokens that are learnt: 6 to 6" in result.out
    assert "1 left out, empty: the prompt or an answer is empty (rows.jsonl, line 2)" in result.out
    assert "1 left out, too long" in result.out
    assert data("--max-length 5").status == 1


def test_problems_lose_their_reply_and_keep_their_answer(data):
    write(*[{"prompt": [USER, REPLY | {"content": "It is 7."}], "answer": 7}] * 3)
    result = data("--show 2")
    assert result.out.count(f"answer 7\n{ASKED}\n") == 2
    assert "It is" not in result.out
    assert "3 usable by fastrl train" in result.out
    assert "3 changed: the reply is cut from the prompt (rows.jsonl, line 1)" in result.out
    assert data("--max-length 9").failed_with("fastrl train has no --max-length", "--for sft")
    write({"question": "x" * 300, "answer": 1})
    assert data().failed_with("rows.jsonl, line 1", "no room in a context of 256")


def test_pairs_for_a_policy_and_for_a_reward_model(data):
    write({"prompt": "Hi", "good": "Yes", "bad": "No"})
    flags = "--chosen-column good --rejected-column bad"
    assert f"line 1, rejected\n{ASKED}⟦No<end>⟧" in data(flags).out
    assert f"line 1, chosen\n{ASKED}Yes<end>⟦\n⟧" in data(f"{flags} --for reward").out


def test_the_template_and_its_variables_are_those_of_training(data):
    write({"prompt": "Hi", "completion": "Yes"})
    turn = (
        "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' else mark }}{% endfor %}"
    )
    Path("own.jinja").write_text(turn)
    assert "\nHi?!⟦Yes<end>⟧" in data("--chat-template-file own.jinja --chat-template-kwargs mark=?!").out


def test_a_terminal_gets_colours_and_nothing_from_the_data_that_it_would_obey(data, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    write({"prompt": "\x1b[2J[red]Hi", "completion": "Yes"})
    shown = data().out
    assert "\\x1b[2J[red]Hi" in shown
    assert "\x1b[32mYes<end>\x1b[0m" in shown
