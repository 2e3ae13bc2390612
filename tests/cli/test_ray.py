"""Rollout workers on a real local Ray."""

import os
import signal
import socket
import threading
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from fastrl import train as api
from fastrl.parallel.on_ray import cluster, pool
from fastrl.train.policy_update import PolicyUpdate

ray = pytest.importorskip("ray")

# Kills its process in step 2, as often as there are files named "life...".
MORTAL = """
import os, signal

def mortal(completion_ids, trainer_state):
    for life in Path().glob("life*") if trainer_state.global_step == 1 else ():
        try:
            life.unlink()
        except FileNotFoundError:
            continue
        os.kill(os.getpid(), signal.SIGKILL)
    return toy(completion_ids, trainer_state)
"""
TIMES = ("seconds", "per_second", "staleness")


@pytest.fixture(scope="module")
def _cluster():
    handler = signal.getsignal(signal.SIGTERM)
    with cluster.connected(None, 4, 1, torch.device("cpu"), object_store_memory=80 << 20):
        assert signal.getsignal(signal.SIGTERM) == handler
        yield


@pytest.fixture(scope="module")
def spare_workers(_cluster):
    return []


@pytest.fixture
def _reused_workers(spare_workers, monkeypatch):
    """Two real ones, wiped between runs: a new one takes seconds to import torch."""
    start = pool.start_workers

    def again(blueprint):
        def wipe(worker):
            vars(worker).pop("_equipment", None)
            worker._blueprint = blueprint

        if not spare_workers:
            spare_workers.extend(start(blueprint))
        ray.get([worker.__ray_call__.remote(wipe) for worker in spare_workers])
        return spare_workers

    monkeypatch.setattr(pool, "start_workers", again)
    monkeypatch.setattr(pool.Pool, "close", lambda self: None)


def assert_same_run(read, one, other, tolerance=0.0):
    """A run without workers must keep no activations, which would change its rounding."""
    for log in ("episodes.jsonl", "metrics.jsonl"):
        for a, b in zip(read(f"{one}/{log}"), read(f"{other}/{log}"), strict=True):
            a, b = ({key: x for key, x in line.items() if not key.endswith(TIMES)} for line in (a, b))
            assert a.pop("logprobs", []) == pytest.approx(b.pop("logprobs", []), abs=10 * tolerance)
            assert a == (pytest.approx(b, abs=tolerance) if log == "metrics.jsonl" else b)
    weights = (load_file(f"{folder}/model/model.safetensors") for folder in (one, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read(f"{one}/summary.json")["after"] == read(f"{other}/summary.json")["after"]


@pytest.mark.usefixtures("_cluster")
def test_workers_have_the_priority_of_the_learner():
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)


@pytest.mark.usefixtures("_reused_workers")
def test_a_killed_worker_is_replaced_and_no_staleness_is_the_ordinary_loop(train, read, spare_workers):
    spare_workers.clear()  # a replacement is made from the blueprint that the first had
    with open("rewards.py", "a") as file:
        file.write(MORTAL)
    Path("data.jsonl").write_text("".join(f'{{"question": "{i % 5}?", "answer": 1}}\n' for i in range(15)))
    assert train("--out ordinary --kept-gib 0", "rewards.py:mortal").status == 0
    Path("life").touch()
    result = train("--rollout-workers 2 --max-staleness 0", "rewards.py:mortal")
    assert result.status == 0, result.err
    assert result.err.count("died, and a new one") == 1
    assert_same_run(read, "run", "ordinary", 1e-5)
    assert [step["staleness"] for step in read("run/metrics.jsonl")] == [0] * 4


@pytest.mark.usefixtures("_reused_workers", "fastrl")
def test_an_environment_and_a_reward_from_python_with_lora(model, read):
    from fastrl.envs import make

    def low(completion_ids):
        return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]

    small = {"model": model, "steps": 3, "max_tokens": 3, "prompts_per_step": 3, "group_size": 2}
    small |= {"eval_size": 2, "eval_every": 1, "max_turns": 2, "lora_rank": 2, "learning_rate": 0.01}
    small["data"], given = "data.jsonl", {"env": lambda: make("dataset"), "rewards": [low], "quiet": True}
    api.train(api.TrainConfig(**small, out="ordinary", kept_gib=0), **given)
    api.train(api.TrainConfig(**small, out="run", rollout_workers=2, max_staleness=0), **given)
    assert_same_run(read, "run", "ordinary", 1e-5)
    assert all(step["grad_norm"] for step in read("run/metrics.jsonl"))


@pytest.mark.usefixtures("_reused_workers")
def test_each_episode_comes_from_the_weights_that_it_names(train, read, monkeypatch):
    versions, update = [], PolicyUpdate.update

    def noting(self, *args):
        versions.append({name: x.clone() for name, x in self.learner.model.state_dict().items()})
        return update(self, *args)

    monkeypatch.setattr(PolicyUpdate, "update", noting)
    assert train("--rollout-workers 2 --max-staleness 2 --steps 5").status == 0
    metrics, oracle = read("run/metrics.jsonl"), tiny.model(tie_word_embeddings=True)
    assert [step["staleness"] for step in metrics] == [0, 1, 2, 2, 2]
    assert metrics[0]["sampler_gap"] < 1e-4 < 1e-2 < metrics[-1]["sampler_gap"]
    for episode in read("run/episodes.jsonl"):
        (turn,), ids = episode["turns"], episode["token_ids"]
        assert turn["policy_version"] == max(0, episode["step"] - 3)
        oracle.load_state_dict(versions[turn["policy_version"]])
        answer = ids[turn["start"] :]
        expected = tiny.logprobs(oracle, ids[: turn["start"]], answer)[range(len(answer)), answer]
        assert episode["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    assert train("--out ordinary --steps 5").status == 0
    sources = ([e["source"] for e in read(f"{folder}/episodes.jsonl")] for folder in ("run", "ordinary"))
    assert next(sources) == next(sources)
    assert train("--out last --model run/model --steps 0").status == 0
    assert read("last/summary.json")["before"] == read("run/summary.json")["after"]


@pytest.mark.usefixtures("_reused_workers")
@pytest.mark.parametrize("flags", ["--dtype bfloat16", "--algorithm dapo --lora-rank 2 --group-size 2"])
def test_a_reward_error_is_told_and_the_run_resumes_bit_for_bit(train, read, flags):
    flags += " --rollout-workers 2 --max-staleness 2 --steps 6"
    assert train(f"{flags} --out whole").status == 0
    Path("fault").write_text("3 1 / 0")
    result = train(f"{flags} --steps 4")
    assert result.status == 1
    assert "fastrl: error: reward function toy raised ZeroDivisionError" in result.err.splitlines()[-1]
    Path("fault").unlink()
    assert train(f"{flags} --steps 4 --resume").status == 0
    assert train(f"{flags} --resume").status == 0  # past the end that it had planned
    assert_same_run(read, "run", "whole")
    if "dapo" in flags:
        assert len(read("run/episodes.jsonl")) > 6 * 4 * 2  # some steps took more than one batch
    assert max(step["staleness"] for step in read("run/metrics.jsonl")) <= 2


@pytest.mark.usefixtures("_reused_workers")
def test_a_run_resumes_with_another_number_of_workers(train, read, monkeypatch):
    assert train("--rollout-workers 2 --out whole").status == 0
    assert train("--rollout-workers 2 --steps 2 --save-every 2").status == 0
    assert train("--resume --rollout-workers 0").failed_with("rollout_workers = 2, not 0")
    start = pool.start_workers
    monkeypatch.setattr(pool, "start_workers", lambda blueprint: start(blueprint)[:1])
    assert train("--resume --rollout-workers 1 --ray-address local").status == 0
    assert_same_run(read, "run", "whole", 1e-5)


@pytest.mark.usefixtures("_reused_workers")
def test_sigterm_while_waiting_saves_the_run(train):
    Path("fault").write_text(f"2 __import__('os').kill({os.getpid()}, signal.SIGTERM) or [0] * 4")
    result = train("--rollout-workers 1 --max-staleness 0 --prompts-per-step 1")
    assert result.status == 128 + signal.SIGTERM
    assert "Stopped after step 1" in result.err


@pytest.mark.usefixtures("_reused_workers")
def test_a_batch_that_keeps_killing_its_worker_stops_the_run(train, monkeypatch):
    monkeypatch.setattr(pool, "RETRIES", 0)
    Path("fault").write_text("2 signal.raise_signal(signal.SIGKILL)")
    result = train("--rollout-workers 2")
    assert result.status == 1
    assert "Stopped after step 1" in result.err
    assert "rollout worker 0 and its replacements died" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rollout-workers 2 --judge rewards.py:toy", "with a judge"),
        ("--rollout-workers 2 --tasks nim", "with tasks"),
        ("--rollout-workers 5", "cannot share 4 prompts_per_step"),
        ("--max-staleness 3", "needs rollout_workers"),
    ],
)
def test_what_cannot_work_is_refused(train, flags, cause):
    assert train(flags).failed_with(cause)
    assert not Path("run").exists()


def test_torchrun_and_what_cannot_be_pickled_are_refused(monkeypatch, tmp_path):
    config, lock = api.TrainConfig(rollout_workers=1, out=tmp_path / "run"), threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be sent.*lock"):
        api.train(config, rewards=[lambda completions: lock])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match="torchrun"):
        api.train(config)


def test_an_address_where_nothing_listens_fails_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "127.0.0.1"):
            with pytest.raises(ConnectionError, match="cannot reach Ray"):
                cluster._join(ray, address)
