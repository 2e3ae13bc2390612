import pytest

from fastrl.run.alarms import Alarms
from fastrl.train import TrainConfig
from fastrl.types import Trajectory, Turn

USUAL = {"reward": 0.3, "reward_std": 0.4, "flat_groups": 0.2, "truncated": 0.1, "entropy": 1.0}
FLAT = {"flat_groups": 1.0, "reward_std": 0.0}

# The first steps of a real quick start.
QUICK_START = {
    "reward": [0.156, 0.25, 0.266, 0.5, 0.531, 0.719, 0.812, 0.828, 0.625, 0.766, 0.547],
    "truncated": [0.812, 0.75, 0.469, 0.328, 0.406, 0.25, 0.25, 0.25, 0.234, 0.156, 0.141],
    "entropy": [1.239, 1.393, 0.926, 0.636, 0.61, 0.561, 0.284, 0.363, 0.264, 0.319, 0.262],
    "flat_groups": [0.25, 0, 0.25, 0, 0, 0, 0.125, 0.375, 0.5, 0.25, 0.625],
}


def raised(steps, rewards=(0, 1), **settings):
    """Each warning's step and first word. `steps` say how they differ from the usual one."""
    alarms = Alarms(TrainConfig(**settings))
    episodes = [Trajectory([0], [Turn(0, 1, reward)], [0.0], 0) for reward in rewards]
    texts = [(i, text) for i, step in enumerate(steps, 1) for text in alarms.check(USUAL | step, episodes)]
    assert all("try" in text.lower() and "--" in text for _, text in texts)
    return [(step, text.split()[0]) for step, text in texts]


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        ({"sampler_gap": 0.2}, "log-probs"),
        (FLAT, "rewards"),
        ({"truncated": 0.7}, "most"),
        ({"entropy": 0.01}, "entropy"),
    ],
)
def test_an_alarm_is_raised_once_and_again_only_after_recovery(bad, word):
    sick, well = [bad] * 20, [{}] * 10
    assert raised(well + sick[:4] + well) == []
    assert raised(well + sick + well[:1] + sick) == [(15, word)]
    assert raised(well + sick + well + sick) == [(15, word), (45, word)]


def test_samples_of_one_token_are_meant_to_be_cut_off():
    assert raised([{"truncated": 1.0}] * 9, max_tokens=1) == []


def test_variance_is_that_which_the_algorithm_learns_from():
    steps = [{"flat_groups": 1.0}] * 5  # problems differ, but no problem's samples do
    assert (raised(steps), raised(steps, algorithm="rebn", group_size=1)) == ([(5, "rewards")], [])
    assert raised([FLAT] * 5, algorithm="rebn", group_size=1) == [(5, "rewards")]


def test_a_reward_that_never_varied_is_no_success():
    assert raised([FLAT | {"reward": 1.0}] * 5, rewards=[1]) == [(5, "rewards")]


@pytest.mark.parametrize("end", [{"reward": 0.7, "flat_groups": 0.8}, {"reward": 1.0, **FLAT}])
def test_the_quick_start_may_end_sure_of_itself(end):
    start = [
        dict(zip(QUICK_START, values, strict=True)) for values in zip(*QUICK_START.values(), strict=True)
    ]
    assert raised(start + [end | {"entropy": 0.002}] * 50) == []


def test_a_run_that_is_getting_better_is_left_alone():
    assert raised([{"truncated": 0.85 - i / 20} for i in range(12)]) == []
    assert raised([{"reward": i / 50, "entropy": 0.01 if i > 5 else 1} for i in range(40)]) == []


def test_steps_without_figures_raise_nothing():
    assert raised([dict.fromkeys(USUAL)] * 12, rewards=[None]) == []
