import json
import math
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastrl.train as api


def test_the_run_folder(train, read, model):
    result = train("--save-every 1")
    assert (result.status, result.err) == (0, "")
    assert all(text in result.out for text in ("step 4/4", "tokens/s", "held-out score", "run/model"))
    names = {"config.toml", "metrics.jsonl", "episodes.jsonl", "summary.json", "checkpoints", "model"}
    assert {path.name for path in Path("run").iterdir()} == names | {"inputs.json"}
    assert sorted(path.stem for path in Path("run/checkpoints").iterdir()) == [
        "step-00000003",
        "step-00000004",
    ]

    metrics, episodes, summary = map(read, ["run/metrics.jsonl", "run/episodes.jsonl", "run/summary.json"])
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    for line in metrics:
        assert math.isfinite(line["loss"])
        assert line["step_seconds"] > line["rollout_seconds"] > 0
        assert line["reward"] == pytest.approx(
            fmean(e["reward"] for e in episodes if e["step"] == line["step"])
        )
    assert len(episodes) == 4 * 4 * 4
    for episode in episodes:
        completion = episode["token_ids"][episode["turns"][0]["start"] :]
        assert episode["reward"] == fmean(token < 130 for token in completion)
    assert (summary["format_version"], summary["steps"], summary["eval_metric"]) == (1, 4, "score")
    assert 0 <= summary["eval_before"] <= 1
    assert summary["eval_after"] == summary["after"]["reward"]

    trained, start = map(AutoModelForCausalLM.from_pretrained, ["run/model", model])
    assert not torch.equal(trained.lm_head.weight, start.lm_head.weight)
    assert AutoTokenizer.from_pretrained("run/model").chat_template == tiny.CHAT_TEMPLATE


def test_a_stored_config_repeats_the_run_and_another_seed_does_not(train, fastrl, read):
    train()
    fastrl("train run/config.toml --out again")
    fastrl("train run/config.toml --out other --seed 1")
    assert read("again/episodes.jsonl") == read("run/episodes.jsonl") != read("other/episodes.jsonl")


def test_without_data_or_out_the_built_in_task_goes_to_a_new_folder(fastrl, model, read):
    for _ in range(2):
        assert fastrl(f"train --model {model} --steps 1 --eval-size 2 --prompts-per-step 1").status == 0
    first, _ = Path("runs").iterdir()
    assert " + " in read(f"{first}/episodes.jsonl")[0]["prompt"]


@pytest.mark.parametrize("suffix", ["json", "csv", "tsv", "parquet"])
def test_each_data_format_gives_the_same_run(train, read, suffix):
    rows, path = read("data.jsonl"), Path(f"data.{suffix}")
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "json":
        path.write_text(json.dumps(rows))
    else:
        lines = [rows[0].keys(), *(row.values() for row in rows)]
        path.write_text("\n".join(("," if suffix == "csv" else "\t").join(map(str, line)) for line in lines))
    train("--steps 1", reward="math")
    train(f"--steps 1 --data {path} --out other", reward="math")
    runs = [read(f"{name}/episodes.jsonl") for name in ("run", "other")]
    first, second = ([(e["token_ids"], str(e["answer"]), e["reward"]) for e in run] for run in runs)
    assert first == second


def test_one_prompt_with_no_answer_is_enough_for_a_reward_of_ones_own(train, read):
    Path("data.jsonl").write_text('{"prompt": "hello"}')
    assert train("--eval-size 0 --steps 1").status == 0
    assert read("run/summary.json")["eval_after"] is None


@pytest.fixture
def config(fastrl, model):
    return api.TrainConfig(model=model, data="data.jsonl", out="run", steps=2, max_tokens=2, group_size=2)


@pytest.mark.parametrize(("slope", "rate"), [(1, 1), (0, 0.5), (-1, 0)])
def test_a_reward_outside_0_to_1_is_judged_by_win_rate(config, slope, rate):
    calls = []

    def drifting(completions):
        calls.append(1)
        return [slope * len(calls) - 20] * len(completions)

    summary = api.train(config, rewards=[drifting], quiet=True)
    assert (summary["eval_metric"], summary["eval_before"], summary["eval_after"]) == ("win_rate", 0.5, rate)


def test_whatever_a_reward_function_logs_is_strict_json(config, read):
    def chatty(completions, log_metric, log_extra):
        log_metric("ratio", math.nan)
        log_extra("odd", [{(1, 2): np.float32("inf"), "x": torch.tensor([1.5])}] * len(completions))
        return [0] * len(completions)

    api.train(config, rewards=[chatty], quiet=True)
    assert read("run/metrics.jsonl")[0]["rewards/ratio"] is None
    assert read("run/episodes.jsonl")[0]["extras"] == {"odd": {"(1, 2)": None, "x": [1.5]}}


def test_a_run_with_python_rewards_never_resumes_with_another_reward(config, fastrl):
    def flaky(completions, trainer_state):
        return [1 / (1 - trainer_state.global_step)] * len(completions)

    with pytest.raises(RuntimeError, match=r"(?s)ZeroDivisionError.*run/model.*resume=True"):
        api.train(config, rewards=[flaky], quiet=True)
    assert fastrl("train --out run --resume").failed_with("flaky (from Python)")

    def mended(completions):
        return [0] * len(completions)

    mended.__name__ = "flaky"
    assert api.train(config, rewards=[mended], resume=True, quiet=True)["steps"] == 2


@pytest.mark.parametrize(("command", "settings"), [("train", api.TrainConfig), ("eval", api.EvalConfig)])
def test_help_has_every_setting(fastrl, command, settings):
    result = fastrl(f"{command} --help")
    assert result.status == 0
    assert all(f"--{name.replace('_', '-')}" in result.out for name in settings.model_fields)
