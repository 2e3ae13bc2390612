import warnings

import pytest

from fastrl.config.files import RECIPES
from fastrl.config.unused import warn_of_unused
from fastrl.train import TrainConfig, load_config, train


def said(config):
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_unused(config)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("setting", "idle", "used"),
    [
        ({"lam": 0.5}, {}, {"algorithm": "turn_ppo"}),
        ({"clip": 0.1}, {"algorithm": "sea"}, {"algorithm": "ppo"}),
        ({"reward_epochs": 2}, {}, {"reward_pairs": 8}),
        ({"sft_data": "x"}, {"reward_pairs": 8}, {"reward_pairs": 8, "sft_steps": 1}),
        ({"reward_weights": 2}, {"judge": "person"}, {"judge": "person", "reward": "math"}),
        ({"burn_in": 1}, {"algorithm": "sea", "sea_mode": "passive"}, {"algorithm": "sea"}),
        ({"group_size": 5}, {"algorithm": "sea", "sea_mode": "offline"}, {"algorithm": "sea"}),
        ({"lam": 0.5}, {"tasks": ["nim", "nim"]}, {"tasks": ["nim", {"algorithm": "ppo"}]}),
        ({"kl_coef": 0.1}, {"tasks": ["nim"], "supervised": True}, {"tasks": ["nim"]}),
    ],
)
def test_a_setting_warns_only_where_it_has_no_effect(setting, idle, used):
    (message,) = said(TrainConfig(**setting, **idle))
    assert f"{next(iter(setting))} has no effect" in message
    assert not said(TrainConfig(**setting, **used))
    assert not said(TrainConfig(**idle))


def test_no_recipe_has_an_unused_setting():
    assert not [message for name in RECIPES for message in said(load_config(name))]


@pytest.mark.parametrize("algorithm", ["sea", "mtpo"])
def test_a_task_cannot_need_a_judge(algorithm, tmp_path):
    config = TrainConfig(tasks=["nim", {"algorithm": algorithm}], out=tmp_path / "run")
    with pytest.raises(ValueError, match=f"task 2: {algorithm} learns"):
        train(config)
    assert not (tmp_path / "run").exists()
