"""Runs that release 0.2.0 left half finished go on to where it would have taken them. See write_runs.py."""

import contextlib
import shutil
import sys
import tomllib
from pathlib import Path

import forked
import pytest
from safetensors.torch import load_file

RUNS = Path(__file__).with_name("runs")
KINDS = sorted(path.parent.name for path in RUNS.glob("*/end.safetensors"))
STEP = 0.003  # the learning rate, and so how far Adam moves a weight in one update
ROUNDING = 0.01  # of that distance


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())  # loading a reward adds to it

    def stopped(kind):
        """Copies the run and what it names, and returns the command that resumes it."""
        shutil.copytree(RUNS, tmp_path, ignore=shutil.ignore_patterns(*KINDS), dirs_exist_ok=True)
        shutil.copytree(RUNS / kind / "run", tmp_path / "run")
        command = tomllib.loads((tmp_path / "run/config.toml").read_text())["command"]
        return f"{command} --out run --resume"

    return stopped


def assert_ends_as_released(kind, run):
    for log in ("metrics.jsonl", "episodes.jsonl"):  # with their timings, so no step was taken again
        assert (run / log).read_text().startswith((RUNS / kind / "run" / log).read_text())
    ours, theirs = forked.lines(run / "metrics.jsonl"), forked.lines(RUNS / kind / "end.jsonl")
    for line, expected in zip(ours, theirs, strict=True):
        assert expected.keys() - line.keys() == set()
        same = {name: x for name, x in expected.items() if "second" not in name}
        assert {name: line[name] for name in same} == {
            name: x if x is None else pytest.approx(x, rel=1e-2, abs=1e-4) for name, x in same.items()
        } | ({"trained_tokens": line["trained_tokens"]} if "trained_tokens" in same else {})

    adapter = run / "adapter/adapter_model.safetensors"
    weights = load_file(adapter if adapter.exists() else run / "model/model.safetensors")
    expected = load_file(RUNS / kind / "end.safetensors")
    assert weights.keys() == expected.keys()
    # Not the largest error: Adam makes a whole step of a gradient that is nothing but rounding.
    errors = {name: (weights[name] - x).abs().mean().item() / STEP for name, x in expected.items()}
    assert {name: error for name, error in errors.items() if not error < ROUNDING} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_reaches_the_released_weights(stopped, tmp_path, kind):
    result = forked.fastrl(stopped(kind) + (" --no-fsdp" if kind == "fsdp" else ""), tmp_path)
    assert result.status == 0, result.err
    assert_ends_as_released(kind, tmp_path / "run")
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["train_dtype"] == "float32"


def on_rank(rank, line):
    forked.connect(rank, Path.cwd() / "ranks")
    return forked.fastrl(line)


def test_shards_resume_on_two_ranks(stopped, tmp_path):
    from released import test_runs  # by the name under which another process finds it

    line = stopped("fsdp")
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(forked.Process(tmp_path)) for _ in range(2)]
        for rank, process in enumerate(ranks):
            process.send(test_runs.on_rank, rank, line)
        results = [process.result() for process in ranks]
    assert [result.status for result in results] == [0, 0], results
    assert_ends_as_released("fsdp", tmp_path / "run")
