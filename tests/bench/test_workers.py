import sys
from pathlib import Path

import pytest

from fastrl.bench.case import Absent
from fastrl.bench.workers import Worker
from fastrl.bench.workload import Workload

WORK = Workload("", "cpu", 1, vocab=100, prompts=2, samples=3, prompt_tokens=5, new_tokens=4)
PLAYER = """
import os
from fastrl.bench.serving import serve_generation

def play(turns, fault=None):
    print("chatter on the standard output")
    if fault == "absent":
        import no_such_peer

    def generate(prompts, samples, tokens, greedy):
        if tokens == turns.workload.new_tokens:
            ballast = b"x" * 2**26
            if fault == "dies":
                os._exit(3)
            tokens -= fault == "short"
        return [[prompt[0] + (fault != "alike") * i] * tokens for prompt in prompts for i in range(samples)]

    serve_generation(turns, generate, pid=os.getpid())
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "player.py").write_text(PLAYER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    workers = []

    def start(**options):
        workers.append(Worker("player:play", WORK, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.finish()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_takes_turns_and_its_memory_is_its_own(start):
    worker = start()
    outputs = worker.warm_up()
    assert outputs["greedy tokens"] == [[prompt[0]] * 8 for prompt in WORK.prompt_ids(0, 8)]
    worker.turn(), worker.turn()
    assert 2**26 < worker.finish() < 2**27
    assert not Path(f"/proc/{outputs['pid']}").exists()


def test_a_missing_peer_is_absent(start):
    with pytest.raises(Absent, match="no_such_peer is not installed"):
        start(fault="absent").warm_up()


@pytest.mark.parametrize(
    ("fault", "message"), [("short", r"\[3\] tokens, not 6 of 4"), ("alike", "alike"), ("dies", "status 3")]
)
def test_a_turn_that_skips_work_or_dies_is_not_timed(start, fault, message):
    worker = start(fault=fault)
    worker.warm_up()
    with pytest.raises(ChildProcessError, match=message):
        worker.turn()


def test_no_two_prompts_start_alike_and_each_turn_has_new_ones():
    first, second = WORK.prompt_ids(2), WORK.prompt_ids(3)
    assert [len(prompt) for prompt in first] == [5, 5]
    assert first[0][0] != first[1][0]
    assert not any(prompt in first for prompt in second)
