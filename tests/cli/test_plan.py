"""`fastrl plan` needs only a model's config, and gives the plan that `fastrl train` makes."""

import re
from pathlib import Path

import pytest
import tiny
from learner import fake_pass

from fastrl.cli import main
from fastrl.train import TrainConfig, setup, tasks


@pytest.fixture
def plan(tmp_path, capsys):
    def run(name, flags):
        fake_pass.config(name).save_pretrained(tmp_path)
        status = main(["plan", "--model", str(tmp_path), "--device", "cuda", *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Qwen3-0.6B", "--memory 24GiB"),
        ("Qwen2.5-7B", "--memory 24GiB --lora-rank 16"),
        ("Qwen2.5-3B", "--memory 80GiB"),
    ],
)
def test_what_fits_with_the_default_flags(plan, name, flags):
    status, text = plan(name, flags)
    peak, free = map(float, re.search(r"estimated (\S+) of (\S+) GiB on cuda", text).groups())
    assert (status, free) == (0, int(flags[9:11]) - 0.5)
    assert free / 2 < peak < free


def test_what_does_not_fit_fails_and_its_advice_works(plan):
    status, text = plan("Qwen2.5-7B", "--memory 80GB")
    assert status == 1
    assert "has 74.0 GiB free" in text
    advice = re.search(r"LoRA \((.*?)\).*--fsdp on (\d+)", text)
    assert plan("Qwen2.5-7B", f"--memory 80GB {advice[1]}")[0] == 0
    assert plan("Qwen2.5-7B", f"--memory 80GB --fsdp --ranks {advice[2]}")[0] == 0


def test_a_card_too_small_for_lora_is_told_the_size_that_lora_needs(plan):
    flags, gib = re.search(r"with (--lora.*?) and (\S+) GiB", plan("Qwen2.5-7B", "--memory 8GiB")[1]).groups()
    assert plan("Qwen2.5-7B", f"{flags} --memory {float(gib) + 0.6:.1f}GiB")[0] == 0  # with CUDA's context
    assert float(gib) < 24


@pytest.mark.parametrize("command", ["train", "sft", "reward", "dpo"])
def test_every_command_refuses_from_the_config_what_cannot_fit(fastrl, monkeypatch, command):
    monkeypatch.setattr("fastrl.limits.available_memory", lambda: 1 << 34)
    fake_pass.config("Qwen2.5-7B").save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    Path("rows.jsonl").write_text('{"prompt": "1", "answer": "1", "chosen": "1", "rejected": "2"}')
    result = fastrl(f"{command} --model large --data rows.jsonl --eval-size 0 --device cpu --out run")
    assert result.failed_with("cpu has 16.0 GiB free", "--lora-rank 16")


def test_a_teacher_takes_its_share(plan, tmp_path):
    assert " of 22.4 GiB" in plan("Qwen3-0.6B", f"--memory 24G --teacher {tmp_path} --algorithm distill")[1]


def test_sea_is_planned_with_its_reference(plan):
    assert ", reference " in plan("Qwen3-0.6B", "--memory 24G --algorithm sea")[1]


@pytest.mark.parametrize("flags", ["--memory 24", "--memory 0GiB", "--memory 1G --ranks 0"])
def test_bad_sizes_are_named(plan, capsys, flags):
    with pytest.raises(SystemExit):
        plan("Qwen3-0.6B", flags)
    assert f"argument {flags.split()[-2]}: '{flags.split()[-1]}' is not" in capsys.readouterr().err


def test_it_is_the_plan_that_a_run_makes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fastrl.limits.available_memory", lambda: 1 << 28)
    monkeypatch.setattr(setup, "longest", lambda *_: 40)
    folder, rows = str(tiny.save(tmp_path)), [{"prompt": "1 + 1", "answer": "2"}] * 9
    config = TrainConfig(model=folder, data=rows, device="cpu", kl_coef=0.1, max_tokens=90, eval_size=0)
    learner = setup.rl_loop(config, tasks.make_task(config, None, None)).learner
    flags = "--device cpu --kl-coef 0.1 --max-tokens 90 --prompt-tokens 40"
    assert main(["plan", "--model", folder, *flags.split()]) == 0
    assert capsys.readouterr().out == f"{learner.plan}\n"
