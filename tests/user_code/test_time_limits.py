import asyncio
import signal
import subprocess
import sys
import threading
import time

import pytest

from fastrl.rewards import FunctionJudge, Pair, RewardError, RewardJudge
from fastrl.rewards.scoring import Scorer
from fastrl.types import Problem
from fastrl.user_code.calling import Caller, TimedOut

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which thread computes")

BATCH = [Problem("1+1?")], ["2"], [[1]]
PROGRAM = """
import os, re, signal, sys, threading, time
from fastrl.envs.calls import awaited
from fastrl.rewards import FunctionJudge, Pair
from fastrl.rewards.scoring import Scorer
from fastrl.types import Problem
from fastrl.user_code.calling import Caller, finished
from fastrl.user_code.watchdog import watchdog
watchdog.patience = 0.5
BATCH = [Problem("1+1?")], ["2"], [[1]]

def power(*_):
    return eval("9**9**9")

async def regex():
    re.match("(a*)*b", "a" * 99)

def announced():
    print("began", flush=True)
    sum(range(10**15))

def tool():
    from fastrl.envs.tools import Toolbox
    Toolbox([power], timeout=0.1).run('{"name": "power", "arguments": {}}')

def among_others():
    start = Caller("env").start
    calls = [start("a sleeper", time.sleep, [99], seconds=0.1)]
    calls.append(start("environment Hard", lambda: awaited(regex()), seconds=0.2))
    [call.wait() for call in calls]
"""


@pytest.fixture
def start():
    started = []

    def start(line):
        command = [sys.executable, "-c", PROGRAM + line]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("line", "named", "function"),
    [
        ("Scorer([power], timeout=0.1).score(*BATCH)", "reward function power", "power"),
        ("Scorer([regex], timeout=0.1).score(*BATCH)", "reward function regex", "regex"),
        ("FunctionJudge(power, 'j', timeout=0.1).compare([Pair('p', 'a', 'b')])", "judge j", "power"),
        ("tool()", "tool power", "power"),
        ("among_others()", "environment Hard", "regex"),
    ],
)
def test_code_that_holds_the_interpreter_lock_ends_the_process_and_is_named(start, line, named, function):
    process = start(line)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert f"fastrl: {named} holds Python's interpreter lock past its limit" in errors
    assert f" in {function}\n" in errors


def test_sigterm_ends_code_that_has_no_limit_and_lets_no_handler_run(start):
    process = start("signal.signal(signal.SIGTERM, lambda *_: None); Scorer([announced]).score(*BATCH)")
    assert process.stdout.readline() == "began\n"
    process.terminate()
    assert "announced holds Python's interpreter lock past SIGTERM" in process.communicate(timeout=120)[1]


def test_an_abandoned_call_does_not_get_the_program_killed_for_work_of_its_own(start):
    process = start("""
import ctypes
Caller("env").start("a sleeper", time.sleep, [99], seconds=0.05).wait()
ctypes.PyDLL(None).usleep(1_500_000)  # holds the lock for three times the watchdog's patience
""")
    assert (*process.communicate(timeout=120), process.returncode) == ("", "", 0)


def test_busy_loops_are_interrupted_and_the_event_loop_goes_on():
    caller, state, ended = Caller("test", always_interrupt=True), {}, threading.Semaphore(0)

    def spin():
        try:
            while True:
                state["running"] = True
        finally:
            ended.release()

    async def spin_on_the_loop():
        spin()

    for function in (spin, spin_on_the_loop):
        call = caller.start("it", function, seconds=60)
        while not state:
            time.sleep(0.01)
        call.deadline = 1e-9
        assert isinstance(call.wait().error, TimedOut)
        assert ended.acquire(timeout=60)
        state.clear()
    assert caller.start("it", asyncio.sleep, [0, "alive"], seconds=60).wait().value == "alive"


def test_a_function_that_waits_past_its_limit_is_left_to_finish():
    began, answered, finished = threading.Event(), threading.Event(), threading.Event()

    def slow():
        began.set()
        answered.wait(60)
        finished.set()

    call = Caller("test").start("it", slow, seconds=0.3)
    assert began.wait(60)
    assert isinstance(call.wait().error, TimedOut)
    answered.set()
    assert finished.wait(60)


def test_a_cancellation_that_escapes_is_the_functions_own_error():
    async def grader(prompt=None, a=None, b=None):
        request = asyncio.ensure_future(asyncio.sleep(9))
        request.cancel()
        await request

    with pytest.raises(RewardError, match="reward function grader raised CancelledError"):
        Scorer([grader]).score(*BATCH)
    for judge in (FunctionJudge, RewardJudge):
        with pytest.raises(RewardError, match="judge j raised CancelledError"):
            judge(grader, source="j").compare([Pair("p", "a", "b")])


@pytest.mark.parametrize("judge", [FunctionJudge, RewardJudge])
def test_a_judge_has_a_limit_too(judge):
    release = threading.Event()
    with pytest.raises(RewardError, match=r"judge j timed out after 0\.05 s"):
        judge(lambda *_: release.wait(60), source="j", timeout=0.05).compare([Pair("p", "a", "b")])
    release.set()
