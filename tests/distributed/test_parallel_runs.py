"""Whole runs on two ranks."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import ANY

import forked
import pytest
import torch
from distributed import on_rank
from safetensors.torch import load

from fastrl.run import checkpoints

ONE_TURN = f"train --model start {forked.ONE_TURN} --steps 3 --eval-samples 2"
MANY_TURNS = f"train --model scratch:1x32 --sft-steps 2 --sft-episodes 4 {forked.MANY_TURNS} --steps 2"


@pytest.fixture(scope="module")
def finished(home, pair, tmp_path_factory):
    """What a command leaves when nothing goes wrong."""

    @functools.cache
    def run(line, ranks=2):
        out = tmp_path_factory.mktemp("whole")
        if ranks == 1:
            assert forked.run(home, forked.fastrl, f"{line} --out {out}").status == 0
        else:
            first, second = pair.fastrl(f"{line} --out {out}")
            assert (first.status, first.err, "2 ranks" in first.out, second) == (0, "", True, (0, "", ""))
        return forked.outcome(out)

    return run


@contextlib.contextmanager
def fault(home, text):
    (home / "fault").write_text(text)
    try:
        yield
    finally:
        (home / "fault").unlink()


def assert_same_weights(*files):
    """Adam makes a whole step, of 3e-3, of a gradient that is nothing but rounding, so a few may differ."""
    ours, expected = map(load, files)
    assert ours.keys() == expected.keys()
    errors = torch.cat([(ours[name] - x).abs().flatten() for name, x in expected.items()])
    assert errors.mean() < 1e-5
    assert (errors > 5e-4).sum() <= 3


def assert_alike(ours, expected):
    """The same episodes, and the same figures but for rounding."""
    for key in ("step", "group", "token_ids", "turns", "source"):
        assert [line[key] for line in ours["episodes"]] == [line[key] for line in expected["episodes"]]
    assert ours["metrics"] == [forked.alike(line, 1e-2) for line in expected["metrics"]]
    assert ours["summary"]["after"] == pytest.approx(expected["summary"]["after"], rel=1e-4)
    assert (ours["summary"] | {"after": ANY}, ours["leftovers"]) == (expected["summary"], [])
    assert_same_weights(ours["weights"], expected["weights"])


@pytest.mark.parametrize(
    ("line", "how"),
    [
        (ONE_TURN, "--no-fsdp"),
        (ONE_TURN, "--fsdp"),
        (MANY_TURNS, "--fsdp"),
        (f"{MANY_TURNS} --prompts-per-step 1", "--no-fsdp"),
        (f"{ONE_TURN} --lora-rank 2 --algorithm dapo", "--fsdp"),
        (f"{ONE_TURN} --lora-rank 2 --algorithm dapo", "--no-fsdp"),
        (f"{ONE_TURN} --teacher start --minibatches 2 --entropy-coef 0.1", "--fsdp"),
        (f"train --model start {forked.BY_AGENT} --steps 2", "--fsdp"),
    ],
    ids=["plain", "sharded", "turns", "an idle rank", "sharded LoRA", "LoRA", "a teacher", "an agent"],
)
def test_a_run_does_not_depend_on_the_number_of_ranks(finished, line, how):
    assert_alike(finished(f"{line} {how}"), finished(line, ranks=1))


JUDGED = f"{forked.SMALL} --steps 2 --judge tasks.py:prefer --eval-temperature 1"
ON_A_FILE = "--model start --data pairs.jsonl --steps 3 --batch-size 3 --eval-size 3 --learning-rate 0.003"
TASKS = """'{"supervised": true}' '{"algorithm": "ppo"}'"""
METHODS = {
    **{command: f"{command} {ON_A_FILE}" for command in ("sft", "reward", "dpo")},
    "sea": f"train --model start --env menu --algorithm sea {JUDGED} --ensemble-size 2 --replay-updates 1",
    "mtpo": f"train --model start --env teacher --max-turns 2 --algorithm mtpo --kl-coef 0.1 {JUDGED}",
    "rlhf": f"train rlhf --model start {JUDGED} --sft-steps 1 --sft-episodes 3 --reward-pairs 6",
    "tasks": f"train --model start --env tasks.py:Talk {forked.SMALL} --steps 1 --tasks {TASKS}",
}


def numbers(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: x for key, item in items for name, x in numbers(item, f"{path}/{key}").items()}
    return {path: value} if isinstance(value, int | float) else {}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_every_method_ends_where_one_process_does(finished, method, lora):
    line = f"{METHODS[method]} {lora}"
    expected = finished(line, ranks=1)
    assert any(step["grad_norm"] for step in expected["metrics"])
    for layout in ("--fsdp", "--no-fsdp"):
        ours = finished(f"{line} {layout}")
        assert [e["token_ids"] for e in ours["episodes"]] == [e["token_ids"] for e in expected["episodes"]]
        assert numbers(ours["summary"]) == pytest.approx(numbers(expected["summary"]), rel=1e-2, abs=1e-3)
        assert bool(ours["adapter"]) == bool(expected["adapter"]) == bool(lora)
        assert_same_weights(ours["weights"], expected["weights"])


def test_shards_hold_the_state_of_a_method_and_are_exported(home, pair, finished, tmp_path):
    line = f"{METHODS['sea']} --fsdp --save-every 1 --resume --out {tmp_path}/run"
    pair.fastrl(f"{line} --steps 1")
    assert "resuming after step 1" in pair.fastrl(line)[0].out
    weights = forked.outcome(tmp_path / "run")["weights"]
    assert weights == finished(f"{METHODS['sea']}  --fsdp")["weights"]
    assert forked.run(home, forked.fastrl, f"export {tmp_path}/run --out {tmp_path}/model").status == 0
    assert (tmp_path / "model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("how", "statement", "status", "cause"),
    [
        ("--no-fsdp", "1 / 0", 1, "low raised ZeroDivisionError"),
        ("--fsdp", "os.kill(os.getpid(), signal.SIGTERM)", 143, ""),
    ],
    ids=["error", "signal"],
)
def test_one_rank_stops_all_and_the_run_is_saved(
    home, pair, finished, tmp_path, how, statement, status, cause
):
    line = f"{ONE_TURN} {how} --out {tmp_path} --resume"
    with fault(home, f"1 2 {statement}"):
        first, second = pair.fastrl(line)
    assert (first.status, second) == (status, (1, "", ""))
    assert all(text in first.err for text in ("Rank 1 stopped", "step 1 of 3. The weights so far", cause))
    assert "resuming after step 1" in pair.fastrl(line)[0].out
    assert forked.outcome(tmp_path) == finished(f"{ONE_TURN} {how}")


def test_shards_are_checked_and_any_layout_resumes_from_any_other(home, pair, finished, tmp_path):
    line = f"{ONE_TURN} --save-every 1 --resume --out {tmp_path}"
    pair.fastrl(f"{line} --steps 1")
    assert "resuming after step 1" in pair.fastrl(f"{line} --fsdp")[0].out
    assert_alike(forked.outcome(tmp_path), finished(ONE_TURN, ranks=1))

    newest = checkpoints.saved(tmp_path)[-1]
    *shards, state = sorted(newest.iterdir())
    assert ([path.suffix for path in shards], state.name) == ([".safetensors"] * 2, "state.json")
    data = shards[1].read_bytes()
    shards[1].write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    shutil.rmtree(tmp_path / "model")
    said = forked.run(home, forked.fastrl, f"{line} --fsdp").out
    assert all(text in said for text in (f"{newest} is damaged", "resuming after step 2"))
    assert_alike(forked.outcome(tmp_path), finished(ONE_TURN, ranks=1))


def test_a_sharded_adapter_is_saved_whole(home, pair, tmp_path):
    line = f"{ONE_TURN} --steps 1 --lora-rank 3 --out {tmp_path}"
    assert pair.fastrl(f"{line}/two --fsdp")[0].status == 0
    assert forked.run(home, forked.fastrl, f"{line}/one").status == 0
    files = (tmp_path / run / "adapter/adapter_model.safetensors" for run in ("two", "one"))
    assert_same_weights(*(file.read_bytes() for file in files))


def test_a_full_disk_on_one_rank_leaves_the_last_shards(pair, tmp_path):
    line = f"{ONE_TURN} --fsdp --save-every 1 --resume --out {tmp_path}"
    pair.fastrl(f"{line} --steps 1")
    pair.ranks[1].send(on_rank.limit_files, 3000).result()
    first, second = pair.fastrl(line)
    pair.run(on_rank.limit_files, None)
    assert (first.status, second.status, "cannot write" in first.err) == (1, 1, True)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000001.shards"]


def test_a_rank_that_dies_does_not_take_the_weights_with_it(home, doomed_pair, tmp_path):
    with fault(home, "1 2 os.kill(os.getpid(), signal.SIGKILL)"):
        first, second = doomed_pair.fastrl(f"{ONE_TURN} --out {tmp_path}")
    assert (first.status, second) == (1, signal.SIGKILL)
    assert all(text in first.err for text in ("lost contact", "step 1 of 3. The weights so far"))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_shards_are_written_costs_that_step(
    pair, doomed_pair, finished, tmp_path, victim
):
    line = f"{ONE_TURN} --fsdp --save-every 1 --resume --out {tmp_path}"
    doomed_pair.ranks[victim].send(on_rank.killed_in_second_save, line)
    survivor = doomed_pair.ranks[1 - victim].send(forked.fastrl, line).result()
    assert (survivor.status, doomed_pair.ranks[victim].result()) == (1, signal.SIGKILL)
    assert "step-00000001.shards. To go on" in survivor.err
    assert survivor.err.endswith("lost contact with the others: one has failed or died\n")
    assert "resuming after step 1" in pair.fastrl(line)[0].out
    assert forked.outcome(tmp_path) == finished(f"{ONE_TURN} --fsdp")


@pytest.mark.parametrize(("how", "error"), [("--no-fsdp", OSError), ("--fsdp", MemoryError)])
def test_an_error_in_one_ranks_backward_pass_ends_both(doomed_pair, tmp_path, how, error):
    line = f"{ONE_TURN} {how} --out {tmp_path}"
    leader, other = doomed_pair.ranks
    leader.send(forked.fastrl, line)
    with other:  # it exits, as the command would
        second = other.send(on_rank.failing_once, line, error("no room")).result()
    first = leader.result()
    assert (first.status, second.status, "no room" in first.err + second.err) == (1, 1, True)
    assert ("Saving failed" if how == "--fsdp" else "The weights so far") in first.err
    assert ("lower micro_batch_tokens" in second.err) == (error is MemoryError)


def test_a_rank_that_runs_out_of_memory_tries_again_and_nothing_is_lost(pair, finished, tmp_path):
    line = f"{ONE_TURN} --out {tmp_path}"
    pair.ranks[0].send(on_rank.failing_once, line, MemoryError())
    pair.ranks[1].send(forked.fastrl, line)
    assert "out of memory; going on with micro-batches of" in pair.results()[0].err
    assert_alike(forked.outcome(tmp_path), finished(ONE_TURN, ranks=1))


@pytest.mark.parametrize("line", [f"{ONE_TURN} --rollout-workers 1", "eval --model start", "export run"])
def test_what_needs_one_process_is_refused(home, tmp_path, monkeypatch, line):
    monkeypatch.chdir(home)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = forked.fastrl(f"{line} --out {tmp_path}/run")
    assert (result.status, "without torchrun" in result.err, os.listdir(tmp_path)) == (1, True, [])


def test_torchrun_resumes_a_run(home, pair, finished, tmp_path):
    pair.fastrl(f"{ONE_TURN} --fsdp --steps 1 --save-every 1 --out {tmp_path}")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{torchrun} --local-addr 127.0.0.1 -m fastrl train --out {tmp_path} --resume --steps 3"
    done = subprocess.run(
        [sys.executable, *command.split()],
        cwd=home,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=forked.PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(text) for text in ("resuming after step 1", "step 3/3", "done in")] == [1] * 3
    assert forked.outcome(tmp_path) == finished(f"{ONE_TURN} --fsdp")
