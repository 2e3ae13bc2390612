import json
from pathlib import Path

import pytest

from fastrl.cli import main
from fastrl.rewards import LabelStore, Pair
from fastrl.train import load_config, train

SMALL = {"sft_steps": 1, "sft_episodes": 2, "reward_pairs": 12, "steps": 1, "prompts_per_step": 2}
SMALL |= {"max_tokens": 4, "eval_size": 4, "eval_every": 0, "out": "run", "data": "prompts.jsonl"}


def write(name, numbers):
    Path(name).write_text("\n".join(json.dumps({"prompt": f"say {i}", "completion": "so"}) for i in numbers))


@pytest.mark.parametrize(("taught", "leaks"), [(20, False), (200, True)])
def test_the_chain_accounts_for_queries_rows_and_held_out_prompts(model, capsys, taught, leaks):
    write("prompts.jsonl", range(20))
    write("taught.jsonl", range(taught))
    asked = []

    def judge(prompt, a, b):
        asked.append(prompt)
        return 0.5 if len(asked) <= 2 else float(a < b)

    summary = train(load_config("rlhf", model=model, sft_data="taught.jsonl", **SMALL), judge=judge)
    assert summary["queries"] == len(asked) - summary["eval_queries"] == 12
    shown = "".join(capsys.readouterr())
    assert "reward: 2 of the rows counted as tie" in shown
    assert ("of the held-out prompts" in shown) == leaks
    assert main(["updates", "run"]) == 0
    assert "update 1: run/sft/model -> run" in capsys.readouterr().out


def test_identical_answers_are_no_query():
    store = LabelStore()
    store.add("judge", Pair("p", "a", "a"), 0.5)
    store.add("judge", Pair("p", "a", "b"), 0.5)
    assert store.count("judge") == 1


def test_a_wrong_model_fails_before_any_label_is_asked(model):
    write("prompts.jsonl", range(20))
    Path("empty").mkdir()
    for wrong in ({"model": model, "reward_base": "empty"}, {"model": "scratch:2x64"}):
        config = load_config("rlhf", sft_data="prompts.jsonl", **SMALL | wrong)
        with pytest.raises((ValueError, OSError), match=r"empty|pretrained --model"):
            train(config, judge=lambda prompt, a, b: 1.0, resume=True)
        assert not Path("run").exists()


def test_a_long_prompt_fails_before_the_first_stage(model):
    write("short.jsonl", range(20))
    write("prompts.jsonl", [*range(20), "x" * 300])
    config = load_config("rlhf", model=model, sft_data="short.jsonl", **SMALL)
    with pytest.raises(ValueError, match=r"prompts\.jsonl, line 21: the prompt is too long"):
        train(config, judge=lambda prompt, a, b: 1.0)
    assert not Path("run").exists()
