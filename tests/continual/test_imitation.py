from pathlib import Path

import pytest

from fastrl.train import TrainConfig, train

MOODY = """
from fastrl.envs import Env

class Moody(Env):
    def __init__(self, broken=False):
        self.broken = broken

    def reset(self, seed=None):
        self.odd = seed % 2
        return "?", {}

    def step(self, action):
        return "", 1.0, True, False, {}

    def demonstrate(self):
        return "!" if self.odd and not self.broken else str(1 / 0)
"""
SMALL = {"max_tokens": 1, "prompts_per_step": 8, "eval_size": 2, "steps": 2, "out": "run"}


def test_a_failed_demonstration_is_left_out_and_a_broken_player_is_named(model, lines):
    Path("moody.py").write_text(MOODY)
    task = {"env": "moody.py:Moody", "supervised": True}
    with pytest.raises(ValueError, match="demonstrations in a row: ZeroDivisionError"):
        train(TrainConfig(model=model, tasks=[task | {"env_args": {"broken": True}}], **SMALL))
    with pytest.warns(RuntimeWarning, match="a demonstration was lost to ZeroDivisionError"):
        train(TrainConfig(model=model, tasks=[task], **SMALL), quiet=True)
    assert 2 <= len(lines("run/episodes.jsonl")) < 16


def test_the_adapter_of_an_earlier_stage_does_not_pass_for_the_result(model):
    tasks = [{"reward": "toys.py:high", "lora_rank": 2}, {"reward": "toys.py:low"}]
    config = TrainConfig(model=model, data="data.jsonl", tasks=tasks, **SMALL)
    Path("fault").write_text("1")
    with pytest.raises(Exception, match="as planned"):
        train(config, quiet=True)
    assert Path("run/adapter").is_dir()
    train(config, resume=True, quiet=True)
    assert not Path("run/adapter").exists()
