import json
from pathlib import Path
from statistics import fmean

import pytest


def test_the_figures_follow_from_the_episodes(fastrl, model, read):
    flags = "--data data.jsonl --reward rewards.py:toy --max-tokens 2 --samples 4 --limit 6 --out new/e.jsonl"
    result = json.loads(fastrl(f"eval --model {model} {flags} --json").out)
    episodes = read("new/e.jsonl")
    solved = [[e["reward"] == 1 for e in episodes if e["group"] == group] for group in range(6)]
    assert (result["problems"], len(episodes)) == (6, 24)
    assert 0 < result["accuracy"] == pytest.approx(fmean(map(fmean, solved)))
    assert result["pass@1"] < result["pass@2"] < result["pass@4"] == pytest.approx(fmean(map(any, solved)))
    assert result["length"] == fmean(len(e["logprobs"]) for e in episodes)


def test_the_built_in_task_gives_the_figures_of_the_run(fastrl, model, read):
    flags = "--reward rewards.py:toy --steps 1 --eval-size 6 --learning-rate 0.01 --out run"
    fastrl(f"train --model {model} {flags}")
    result = fastrl("eval --model run/model --reward rewards.py:toy --limit 6")
    shown = {name: float(value) for name, value in map(str.split, result.out.splitlines())}
    assert shown == pytest.approx(read("run/summary.json")["after"], abs=1e-4)


def test_batches_do_not_change_the_result(fastrl, model, monkeypatch):
    line = f"eval --model {model} --data data.jsonl --reward rewards.py:toy --max-tokens 2 --samples 2"
    whole = fastrl(line)
    monkeypatch.setattr("fastrl.rollout.evaluation.EVAL_BATCH", 6)
    assert whole.status == 0
    assert fastrl(line) == whole


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out data.jsonl", "data.jsonl exists"),
        ("--out data.jsonl/e.jsonl", "cannot write"),
        ("--samples 0", "samples = '0'"),
        ("--steps 3", "unknown argument --steps"),
        ("", "'./absent' is not a folder"),
    ],
)
def test_a_bad_flag_is_one_line(fastrl, flags, cause):
    before = Path("data.jsonl").read_text()
    assert fastrl(f"eval --model ./absent {flags}").failed_with(cause)
    assert Path("data.jsonl").read_text() == before
