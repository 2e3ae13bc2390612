import sys

import pytest

from fastrl.rewards import math_reward
from fastrl.rewards.loading import load_reward


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/neighbour_of_math.py").write_text("BONUS = 5")
    (tmp_path / "mine/math.py").write_text(
        "from neighbour_of_math import BONUS\ndef bonus(): return BONUS\nclass Judge: pass"
    )
    (tmp_path / "local_rewards.py").write_text("def one(): return 1")
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])


def test_the_three_forms():
    assert load_reward("math") is load_reward("fastrl.rewards:math_reward") is math_reward
    assert load_reward("local_rewards:one")() == 1
    assert load_reward("mine/math.py:bonus")() == 5
    assert load_reward("mine/math.py:bonus") is load_reward("./mine/math.py:bonus")
    assert sys.modules["math"].sqrt(4) == 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("maths", 'expected "math"'),
        ("mine/math.py", 'expected "math"'),
        ("absent.py:f", "there is no file"),
        ("absent_module:f", "No module named 'absent_module'"),
        ("broken.py:f", "importing broken.py raised ZeroDivisionError"),
        ("mine/math.py:bonsu", "has no 'bonsu'; it has bonus"),
        ("mine/math.py:BONUS", "not a function"),
        ("mine/math.py:Judge", "is a class"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(ValueError, match=message):
        load_reward(spec)
