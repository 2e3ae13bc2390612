import json
import math
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.tokens import PolicyTokens
from fastrl.train import DpoConfig, SftConfig, dpo, sft

PAIRS = [{"prompt": f"say {i}", "chosen": f" {i} good", "rejected": f" {i} bad"} for i in range(20)]
TURNS = [("system", "be"), ("user", "hi"), ("assistant", "yo"), ("user", "and?"), ("assistant", "no")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]


def stored(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return json.loads(Path(folder, "summary.json").read_text()), [json.loads(line) for line in lines]


def learned_text(model, path, chat_template=True):
    """The text of the first example, with what is trained on in brackets."""
    policy = PolicyTokens(AutoTokenizer.from_pretrained(model), read_demonstrations(path), 256, chat_template)
    (trajectory,) = policy.encode(policy.examples.kept[0])
    pieces = [policy.tokenizer.decode([token]) for token in trajectory.token_ids]
    for turn in trajectory.turns:
        pieces[turn.start] = "[" + pieces[turn.start]
        pieces[turn.end - 1] += "]"
    return "".join(pieces)


def test_only_the_assistants_tokens_are_learned(models, write):
    llama, gpt2 = models / "llama", models / "gpt2"
    chat = write([{"messages": CHAT}])
    opening = "<start>system\nbe<end>\n<start>user\nhi<end>\n<start>assistant\n"
    rest = "\n<start>user\nand?<end>\n<start>assistant\n[no<end>]"
    assert learned_text(llama, chat) == f"{opening}[yo<end>]{rest}"
    assert (
        learned_text(gpt2, chat)
        == "System: be\nUser: hi\nAssistant:[yo<end>]\nUser: and?\nAssistant:[no<end>]"
    )
    assert learned_text(llama, write([{"prompt": CHAT[:4], "completion": "no"}])) == f"{opening}yo<end>{rest}"

    plain = write([{"prompt": "it is", "completion": " so"}])
    assert learned_text(llama, plain) == "<start>user\nit is<end>\n<start>assistant\n[ so<end>]"
    assert learned_text(llama, plain, chat_template=False) == learned_text(gpt2, plain) == "it is[ so<end>]"
    Path("data.csv").write_text("prompt,completion\nit is, so\n")
    assert learned_text(gpt2, "data.csv") == "it is[ so<end>]"

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    called = learned_text(llama, write([{"messages": [CHAT[1], call]}]))
    assert called.endswith('[<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call><end>]')


def test_the_sft_loss_is_that_of_transformers(models, write):
    rows = [{"prompt": "a b", "completion": " c"}, {"prompt": "d", "completion": " e f g"}]
    sft(SftConfig(model=models / "gpt2", data=write(rows), out="run", eval_size=0), quiet=True)
    model, encode = AutoModelForCausalLM.from_pretrained(models / "gpt2"), tiny.tokenizer().encode
    logp = []
    for row in rows:
        tokens = [*encode(row["completion"]), tiny.EOS]
        logp += tiny.logprobs(model, encode(row["prompt"]), tokens)[range(len(tokens)), tokens].tolist()
    summary, (step,) = stored("run")
    assert step["loss"] == pytest.approx(-sum(logp) / len(logp), rel=1e-5)
    assert summary["eval_after"] is None


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_model_feeds_the_next(kind, models, write, command):
    data = write([{**pair, "prompt": [{"role": "user", "content": pair["prompt"]}]} for pair in PAIRS])
    fast = f"--data {data} --learning-rate 0.003 --epochs 3"
    out = command(f"sft --model {models / kind} --out sft {fast}")
    assert out.splitlines()[-1].startswith("next: fastrl reward --model sft/model")
    assert "  loss " in out
    summary, steps = stored("sft")
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]  # 16 examples, 8 a step
    assert steps[0]["reward"] is None
    assert steps[0]["step_seconds"] > 0
    assert summary["eval_after"] == pytest.approx(math.exp(-summary["after"]["loss"]))
    assert summary["eval_after"] > 2 * summary["eval_before"]
    assert AutoTokenizer.from_pretrained("sft/model").chat_template

    for name in ("reward", "dpo"):
        command(f"{name} --model sft/model --out {name} {fast}")
        summary, steps = stored(name)
        assert (summary["eval_before"], summary["eval_after"]) == (0.5, 1)
        assert steps[0]["loss"] == pytest.approx(math.log(2))
    small = "--steps 1 --max-tokens 3 --prompts-per-step 2 --group-size 2 --eval-size 1"
    command(f"train --algorithm ppo --model dpo/model --reward model:reward/model --data {data} {small}")


@pytest.mark.parametrize("name", ["sft", "reward", "dpo"])
def test_a_resumed_run_is_the_same_bit_for_bit(name, models, write, command):
    flags = f"--model {models / 'llama'} --data {write(PAIRS)} --batch-size 6 --learning-rate 0.003"
    command(f"{name} {flags} --steps 5 --out whole")
    command(f"{name} {flags} --steps 2 --out parts --save-every 1 --eval-every 1")
    assert "resuming after step 2" in command(f"{name} --out parts --resume --steps 5")
    weights = [Path(run, "model/model.safetensors").read_bytes() for run in ("whole", "parts")]
    assert weights[0] == weights[1]
    assert stored("whole")[0]["after"] == stored("parts")[0]["after"]
    write([*PAIRS[1:], PAIRS[0] | {"chosen": "other"}])
    assert "have changed" in command(f"{name} --out parts --resume --steps 6", status=1)


def test_what_is_left_out_is_counted_with_its_line(models, write, command):
    faulty = [{"chosen": "x", "rejected": "x"}, {"rejected": " "}, {"chosen": "long " * 99}, {"prompt": None}]
    flags = (
        f"--model {models / 'llama'} --data {write([*PAIRS[:5], *(PAIRS[0] | f for f in faulty)])} --steps 0"
    )
    out = command(f"dpo {flags} --out dpo")
    data = stored("dpo")[0]["data"]
    lines = {
        reason: [int(row.split()[-1]) for row in about["rows"]] for reason, about in data["left_out"].items()
    }
    assert {reason: found for reason, found in lines.items() if found} == {
        "identical": [6],
        "empty": [7, 9],
        "too_long": [8],
    }
    assert data["train"] + data["held_out"] == 5
    assert "2 left out, empty" in out
    assert "1 left out, too long" in out
    assert "(data.jsonl, line 6)" in out

    assert "1 changed, shortened" in command(f"reward {flags} --out reward")
    # The last two tokens are the template's.
    assert "7 left out, identical" in command(f"reward {flags} --max-length 2", status=1)
    assert "nothing to learn from" in command(f"sft {flags} --max-length 5", status=1)


def test_rankings_and_plain_texts_train_by_dpo(models, write):
    ranked = [{"prompt": f"q{i}", "ranking": ["a", "b", "c"]} for i in range(5)]
    plain = [{"chosen": f"{i} good", "rejected": f"{i * (i % 2)} bad"} for i in range(10)]
    for index, rows in enumerate([ranked, plain]):
        settings = {"loss": "slic", "learning_rate": 3e-3, "steps": 5, "out": f"run{index}"}
        assert dpo(DpoConfig(model=models / "llama", data=write(rows), **settings))["eval_after"] > 0.6


def test_an_adapter_and_bfloat16(models, write, command):
    flags = f"--model {models / 'llama'} --data {write(PAIRS)} --learning-rate 0.003"
    command(f"dpo {flags} --lora-rank 2 --dtype bfloat16 --out run")
    before, after = (AutoModelForCausalLM.from_pretrained(m) for m in (models / "llama", "run/model"))
    torch.testing.assert_close(after.lm_head.weight, before.lm_head.weight, rtol=2**-7, atol=0)  # as trained
    assert stored("run")[0]["eval_after"] > 0.5


def test_mistakes_are_explained(models, write, command):
    flags = f"--model {models / 'llama'} --data {write(PAIRS[:1])}"
    assert "--data FILE is needed" in command("sft", status=2)
    assert "unless --eval-size is 0" in command(f"dpo {flags}", status=1)
    assert "belongs to the dpo loss" in command(f"dpo {flags} --loss ipo --label-smoothing 0.1", status=1)
    assert "no config file" in command("reward none.toml", status=1)
    Path("dpo.toml").write_text(
        f'command = "dpo"\ndata = "data.jsonl"\neval_size = 0\nmodel = "{models}/gpt2"'
    )
    assert "is a config for `fastrl dpo`" in command("sft dpo.toml", status=1)
    assert not Path("runs").exists()
    assert "step 1/1" in command("dpo dpo.toml")
    with pytest.raises(TypeError, match="SftConfig"):
        sft(DpoConfig(data="data.jsonl"))


def label(i, probability, source="person"):
    sides = {"chosen": f"Human: {i}\n\nAssistant: yes", "rejected": "no"}
    return {"version": 1, "source": source, "prompt": f"say {i}", **sides, "probability": probability}


def test_sft_imitates_only_the_winners_of_a_judges_labels(write):
    examples = read_demonstrations(write([label(i, p) for i, p in enumerate([1, 0.5, None, 0.2])]))
    assert [(e.prompt, *e.answers) for e in examples.kept] == [
        ("say 0", label(0, 1)["chosen"]),
        ("say 3", "no"),
    ]
    assert (examples.rows("tie"), examples.rows("skipped")) == (
        ["data.jsonl, line 2"],
        ["data.jsonl, line 3"],
    )


def test_labels_of_several_judges_are_counted_and_their_columns_are_fixed(models, write, command):
    data = write([label(0, 1), label(1, 1, "llm:x"), label(2, 1, "llm:x")])
    line = f"dpo --model {models / 'llama'} --data {data} --steps 0"
    assert "2 judges are used together: 2 by 'llm:x', 1 by 'person'" in command(line)
    assert "judge's labels" in command(f"{line} --chosen-column rejected --rejected-column chosen", 1)


def test_a_file_with_no_answers_is_named_with_its_columns(write, command):
    assert "among 'prompt';" in command(f"dpo --data {write([{'prompt': 'a'}])}", 1)


def test_offline_settings_with_no_effect_warn_and_the_update_can_be_analysed(models, write, command):
    settings = {"steps": 1, "epochs": 3, "max_length": 300}
    with pytest.warns(RuntimeWarning) as caught:
        dpo(DpoConfig(model=models / "llama", data=write(PAIRS), out="run", **settings), quiet=True)
    said = " ".join(str(warning.message) for warning in caught)
    assert "epochs has no effect" in said
    assert "reads only 256 tokens" in said
    assert command("updates run --json") == command(f"updates {models / 'llama'} run --json")


def test_a_row_is_counted_once_however_often_it_is_sifted(models, write):
    kept, lost = ["a", "", "b", "c" * 300], ["a", "", "c" * 300]
    data = write([{"prompt": "say", "ranking": answers} for answers in (kept, lost)])
    config = DpoConfig(model=models / "llama", data=data, out="run", steps=0, eval_size=0)
    account = dpo(config, quiet=True)["data"]
    assert account["changed"]["fewer_answers"] == {"count": 1, "rows": ["data.jsonl, line 1"]}
    assert account["left_out"]["too_long"] == {"count": 1, "rows": ["data.jsonl, line 2"]}
