import json
from pathlib import Path
from statistics import fmean

import pytest
import tiny

from fastrl.engine import Engine
from fastrl.rollout.collector import Collector
from fastrl.train import probes
from fastrl.types import Problem, Trajectory, Turn

TOY = "--data data.jsonl --reward rewards.py:toy --max-tokens 2"


def answer(completion, right=True, problem=0, prompt="Why?"):
    info = {"prompt": prompt, "completion": completion}
    return Trajectory([0, 0], [Turn(1, 2, float(right))], [0.0], problem, True, info)


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("completion", "prompt", "expected"),
    [
        ("5. Wait, no: 6.", "Why?", True),
        ("I'll Re-evaluate it.", "Why?", True),
        ("Double-check: 6.", "Why?", True),
        ("Let\u2019s verify.", "Why?", True),
        ("The waiter is awaited.", "Why?", False),
        ("They wait 6 hours.", "How long do they wait?", False),
        ("They wait 5 hours. Hmm, 6.", [said("user", "How long do they wait?")], True),
        ([said("assistant", "5"), said("user", "Try again."), said("assistant", "6")], "Why?", False),
        ([said("assistant", "5, hmm"), said("user", "No."), said("assistant", "6")], "Why?", True),
    ],
)
def test_reflection_is_the_models_own_words(completion, prompt, expected):
    assert probes.reflects(answer(completion, prompt=prompt)) is expected


def test_reflection_may_help_on_each_problem_and_yet_be_right_less_often():
    easy = [answer("wait"), *[answer("so")] * 4, answer("so", False)]
    hard = [answer("wait", True, 1), *[answer("wait", False, 1)] * 3, answer("so", False, 1)]
    assert probes.reflection(easy + hard) == pytest.approx(
        {"reflection": 5 / 11, "accuracy_with": 2 / 5, "accuracy_without": 4 / 6, "paired_gain": 0.225}
    )
    assert probes.reflection([answer("so")]) == {"reflection": 0, "accuracy_without": 1}


def test_the_manual_lists_every_word():
    manual = " ".join((Path(__file__).parents[2] / "docs/reference/metrics.md").read_text().split())
    assert ", ".join(probes.REFLECTION_WORDS) in manual


@pytest.mark.parametrize("start", ["", "<start>"])
def test_the_text_that_each_template_gives_the_model(start):
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = bool(start)
    collector = Collector(Engine(tiny.model(), tokenizer), system_prompt="Be brief.")

    def text(name):
        with probes.under_template(collector, name) as templated:
            return tokenizer.decode(templated.encode(Problem("{{ 1 + 1 }}?")))

    assert text("none") == start + "Be brief.\n\n{{ 1 + 1 }}?"
    assert text("r1").endswith("</answer>.\nBe brief.\nUser: {{ 1 + 1 }}?\nAssistant: <think>")
    assert text("qwen_math").startswith(start + "<|im_start|>system\n")
    assert text("qwen_math").endswith(
        "\\boxed{}.\n\nBe brief.<|im_end|>\n<|im_start|>user\n{{ 1 + 1 }}?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert text("chat") == "<start>system\nBe brief.<end>\n<start>user\n{{ 1 + 1 }}?<end>\n<start>assistant\n"


def test_the_figures_follow_from_the_episodes_and_from_plain_evaluations(fastrl, model, read):
    line = f"eval --model {model} {TOY} --samples 3 --json"
    result = json.loads(fastrl(f"{line} --probes --out e.jsonl").out)
    templates, episodes = result.pop("templates"), read("e.jsonl")
    assert list(templates) == ["r1", "qwen_math", "chat", "none"]
    for name, figures in templates.items():
        assert figures["reward"] == pytest.approx(
            fmean(e["reward"] for e in episodes if e["template"] == name)
        )
    assert len({tuple(e["token_ids"][: e["turns"][0]["start"]]) for e in episodes}) == 4 * 10
    assert result == json.loads(fastrl(line).out)
    assert json.loads(fastrl(f"{line} --no-chat-template").out).items() < templates["none"].items()


def test_a_base_model_has_no_chat_row(fastrl, model):
    Path(tiny.save("base"), "chat_template.jinja").unlink()
    table = fastrl(f"eval --baseline base --model {model} {TOY} --probes").out.partition("\n\n")[2]
    rows = [" ".join(line.split()[:2]) for line in table.splitlines()[1:]]
    assert rows[-3:] == ["chat after", "none before", "none after"]
    assert "chat before" not in rows


def test_a_run_is_measured_as_it_measured_itself(fastrl, train, read):
    train("--seed 3 --eval-samples 8")
    summary = read("run/summary.json")
    assert summary["before"] != summary["after"]
    header, *rows = map(str.split, fastrl("eval --run run").out.splitlines())
    for column, when in enumerate(header, 1):
        shown = {row[0]: float(row[column]) for row in rows if row[column] != "-"}
        assert shown == pytest.approx(summary[when], abs=1e-4)

    assert fastrl("eval --run run --seed 4 --samples 1 --max-tokens 1 --out e.jsonl").status == 0
    episodes = read("e.jsonl")
    assert [(e["when"], len(e["logprobs"])) for e in episodes] == [("before", 1)] * 2 + [("after", 1)] * 2
    assert not {e["prompt"] for e in episodes} & {e["prompt"] for e in read("run/episodes.jsonl")}
    assert json.loads(fastrl("eval --run run --data data.jsonl --json").out)["after"]["problems"] == 10


def test_a_run_that_held_nothing_out_needs_data(fastrl, train):
    train("--eval-size 0 --steps 1")
    assert fastrl("eval --run run").failed_with("trained on all of data.jsonl", "--data")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--run .", "is not a run folder"),
        ("--baseline ./absent", "'./absent' is not a folder"),
        ("--baseline MODEL --model ./absent", "'./absent' is not a folder"),
        (f"--probes --system-prompt {'x' * 150}", "template r1: data.jsonl, line 1"),
    ],
)
def test_a_mistake_is_found_before_any_episode(fastrl, model, flags, cause):
    flags = flags.replace("MODEL", str(model))
    assert fastrl(f"eval --model {model} {TOY} {flags} --out e.jsonl").failed_with(cause)
    assert not Path("e.jsonl").exists()
