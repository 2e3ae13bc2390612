import itertools
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.rollout.evaluation import pass_at_k, problem_rewards, summarise, win_rate
from fastrl.types import Trajectory, Turn


def episode(group, reward, length=1, terminated=True, **rewards):
    turns = [Turn(1, 1 + length, reward)]
    return Trajectory([5] * (1 + length), turns, [-1.0] * length, group, terminated, {"rewards": rewards})


@given(st.lists(st.booleans(), min_size=1, max_size=8))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(outcomes):
    for k in range(1, len(outcomes) + 1):
        expected = fmean(any(subset) for subset in itertools.combinations(outcomes, k))
        assert pass_at_k(len(outcomes), sum(outcomes), k) == pytest.approx(expected)


def test_a_worked_summary():
    first = [episode(0, 1, 2), episode(0, 0, 4), episode(0, 0.5, 6, terminated=False)]
    assert summarise([*first, *[episode(1, 0, 2)] * 3]) == pytest.approx(
        {"problems": 2, "accuracy": 1 / 6, "score": 0.25, "reward": 0.25, "truncated": 1 / 6}
        | {"pass@1": 1 / 6, "pass@2": 1 / 3, "pass@3": 1 / 2}
        | {"length": 3, "length_correct": 2, "length_wrong": 3.2, "length_max": 6}
    )


def test_a_length_penalty_does_not_make_a_right_answer_wrong():
    result = summarise([episode(0, 0.9, math=1, brevity=-1), episode(1, -0.1, math=0, brevity=-1)])
    assert (result["accuracy"], result["score"], result["reward"]) == pytest.approx((0.5, 0.5, 0.4))


def test_the_first_function_that_applies_decides():
    assert summarise([episode(0, 2, math=None, code=1), episode(1, 1, math=0, code=1)])["accuracy"] == 0.5


def test_a_reward_outside_0_to_1_has_no_score():
    assert "score" not in summarise([episode(0, -3), episode(1, 0.5)])


def test_unscored_episodes_are_left_out():
    episodes = [episode(0, None), episode(1, 1), episode(1, None), episode(2, 0), episode(2, 1)]
    assert summarise(episodes)["accuracy"] == pytest.approx(2 / 3)
    assert problem_rewards(episodes) == [None, 1, 0.5]
    with pytest.raises(ValueError, match="None for all"):
        summarise(episodes[:1])


def test_a_tie_counts_half_in_the_win_rate():
    assert win_rate([-5, -5, 2, 9, None], [-4, 0, 2, 8, 1]) == pytest.approx(3 / 5)
