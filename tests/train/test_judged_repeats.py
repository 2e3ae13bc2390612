import warnings

import pytest
import tiny

from fastrl.envs import Env
from fastrl.train import TrainConfig, train


class OneOpening(Env):
    def reset(self, seed=None):
        return "Hello.", {}

    def step(self, action):
        return "Bye.", 0.0, True, False, {}


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_a_win_rate_from_one_greedy_conversation_warns(tmp_path, temperature):
    small = {"steps": 0, "max_tokens": 3, "eval_size": 4, "eval_temperature": temperature}
    config = TrainConfig(model=tiny.save(tmp_path / "model"), out=tmp_path / "run", **small)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(config, env=OneOpening, judge=lambda prompt, a, b: 1.0, quiet=True)
    assert any("4 held-out comparisons repeat 1" in str(w.message) for w in caught) == (temperature is None)
