import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastrl.config.sampling import SamplingSettings
from fastrl.envs.tools import Toolbox, by_name
from fastrl.rewards import Pair, RewardError, load_judge
from fastrl.rewards.loading import load_reward
from fastrl.rewards.scoring import Scorer
from fastrl.train.tasks import env_factory
from fastrl.types import Problem
from fastrl.user_code import outages
from fastrl.user_code.worker import Killed, in_worker, worker_of

SOURCE = '''
import asyncio, atexit, enum, fractions, os, pathlib
os.environ["SET_BY_THE_USER"] = "yes"
atexit.register(lambda: pathlib.Path("seen").write_text(repr(seen)))
seen = []

class Mine(Exception): ...
class Unit(enum.Enum):
    C = "C"

def value(completions, log_extra, log_metric, scale=1):
    seen.extend(completions)
    log_extra("text", (text for text in completions))
    log_metric("size", len(completions))
    return [eval(text) for text in completions]

async def count(completions, **_):
    return [fractions.Fraction(len(seen), 2)] * len(completions)

def fails(completions):
    if "3" in completions:
        raise Mine("no")
    return [0] * len(completions)

def longer(prompt, a, b):
    return len(a) > len(b)

def larger(prompt, a, b):
    return eval(a) > eval(b)

class Clock:
    def reset(self, seed=None):
        return str(os.getpid() if seed else "the same"), {}

    def step(self, action):
        return "", eval(action), False, False, {}

def calculate(expression: str):
    """Evaluate it."""
    return eval(expression)

async def convert(unit: Unit):
    return {"unit": unit.name, "process": os.getpid()}

TOOLS = [calculate, convert]
'''
SPECS = [f"mine.py:{name}" for name in ("value", "count", "fails", "longer", "larger", "TOOLS")]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("SET_BY_THE_USER", "no")
    monkeypatch.setattr(outages, "PAUSES", (0, 0))
    Path("mine.py").write_text(SOURCE)


def score(names, texts, timeout=60):
    scorer = Scorer([load_reward(f"mine.py:{name}") for name in names.split()], timeout=timeout)
    problems = [Problem("p", source=f"line {i // 2}") for i in range(len(texts))]
    return scorer.score(problems, texts, [[]] * len(texts), groups=[i // 2 for i in range(len(texts))])


def run(box, name, **arguments):
    return box.run(json.dumps({"name": name, "arguments": arguments}))[0]


def test_functions_behave_in_the_worker_as_they_do_here():
    def use():
        with pytest.raises(RewardError) as caught:
            score("fails", ["1", "3"])
        box = Toolbox(by_name("mine.py:TOOLS"), timeout=60)
        results = [run(box, "calculate", expression=text) for text in ("[1, 'é']", "1/0")]
        judged = load_judge("mine.py:longer").compare([Pair("p", "aa", "b")])
        same = score("value count", ["1", "True", "None"]), str(caught.value), judged, box.schemas, results
        return (
            same,
            run(box, "convert", unit="K"),
            json.loads(run(box, "convert", unit="C").content)["process"],
        )

    with in_worker(SPECS):
        *there, process = use()
    assert os.environ["SET_BY_THE_USER"] == "yes"
    assert Path("seen").read_text() == "['1', 'True', 'None']"
    Path("mine.py").write_text(SOURCE.replace("atexit.register", ""))
    assert (*there, os.getpid()) == use()
    assert process != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


@pytest.mark.parametrize("fault", ["9**9**9", "os._exit(1)"])
def test_a_reward_that_hangs_or_crashes_costs_only_its_group(fault):
    with in_worker(SPECS), pytest.warns(RuntimeWarning, match=r"2 episodes were lost.* value .*line 1"):
        scores = score("value fails", ["1", "2", "4", fault, "5", "6"], timeout=1)
    assert scores.total == [1, 2, None, None, 5, 6]
    assert list(scores.lost) == [2, 3]
    assert (scores.extras, scores.metrics) == ({"text": ["1", "2", None, None, "5", "6"]}, {"size": 4})


def test_a_reward_that_fails_on_every_group_stops_the_run():
    with in_worker(SPECS), pytest.raises(RewardError, match="status 1 during reward function value"):
        score("value", ["os._exit(1)"] * 4)


@pytest.mark.parametrize("judge", ["mine.py:larger", "reward:mine.py:value"])
def test_a_judge_that_crashes_skips_a_few_pairs_and_no_more(judge):
    sound, fatal = Pair("p", "2", "1"), Pair("p", "os._exit(1)", "1")
    with in_worker(SPECS), pytest.warns(RuntimeWarning, match="a pair was skipped"):  # noqa: PT031
        compare = load_judge(judge, timeout=60).compare
        assert compare([sound, fatal, sound]) == [1, None, 1]
        with pytest.raises(RewardError, match="ended with status 1"):
            compare([fatal, fatal])


def test_an_episode_outlives_its_worker_only_if_the_environment_repeats_it():
    with in_worker([], envs=["mine.py:Clock"]):
        make_env = env_factory(SamplingSettings(env="mine.py:Clock"))
        same, other, fatal = make_env(), make_env(), make_env()
        for env, seed in (same, 0), (other, 1), (fatal, 0):
            env.reset(seed)
            env.step("1")
        with pytest.raises(Killed):
            fatal.step("os._exit(1)")
        assert same.step("2")[1] == 2
        assert [message["content"] for message in same.messages] == ["the same", "1", "2"]
        with pytest.raises(RuntimeError, match="a new Clock did not repeat the episode"):
            other.step("2")


def test_a_tool_that_hangs_is_an_outage_and_the_calls_behind_it_are_answered():
    with in_worker(SPECS), ThreadPoolExecutor(4) as pool:
        box, hasty = (Toolbox(by_name("mine.py:TOOLS"), timeout=seconds) for seconds in (60, 0.5))
        hung = pool.submit(run, hasty, "calculate", expression="open('began', 'w').close() or 9**9**9")
        while not (Path("began").exists() or hung.done()):
            pass
        behind = list(pool.map(lambda n: run(box, "calculate", expression=f"{n} + 1").content, range(3)))
        assert (hung.result().ok, hung.result().outage, behind) == (False, True, ["1", "2", "3"])
        slow = run(hasty, "calculate", expression="__import__('time').sleep(9)")
        assert (slow.content, slow.outage) == ("Error: timed out after 0.5 s", False)
        refused = "seen.append(1) or (len(seen) > 1 or exec('raise ConnectionRefusedError'))"
        assert run(box, "calculate", expression=refused).content == "True"


@pytest.mark.parametrize(
    ("start", "functions", "others", "held"),
    [
        ("", ["math", "mine:value", "fastrl.rewards:math_reward"], ["gem:game:Wordle-v0", "a:b"], True),
        ("", ["mine:value"], ["mine.py:Environment"], False),
        ("", ["mine:value", "mine.py:Mine"], [], False),
        ("import torch", ["mine:value"], [], False),
        ("1 / 0", ["mine:value"], [], False),
    ],
)
def test_code_that_may_share_state_with_the_trainer_stays_with_it(start, functions, others, held):
    Path("mine.py").write_text(start + SOURCE)
    with in_worker(functions, others):
        assert (worker_of("mine:value") is not None) == held
    assert worker_of("mine:value") is None
