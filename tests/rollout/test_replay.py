from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.rollout.replay import ReplayBuffer
from fastrl.types import Trajectory, Turn


def episode(name, group, *versions):
    turns = [Turn(1 + i, 2 + i, 1.0, version) for i, version in enumerate(versions or [0])]
    return Trajectory([3] * (1 + len(turns)), turns, [-1.0] * len(turns), group, info={"name": name})


def names(trajectories):
    return [trajectory.info["name"] for trajectory in trajectories]


@given(capacity=st.integers(4, 12), rollouts=st.lists(st.lists(st.integers(1, 4), max_size=4), max_size=5))
def test_it_keeps_the_newest_whole_groups_that_fit(capacity, rollouts):
    buffer, groups = ReplayBuffer(capacity), []
    for step, sizes in enumerate(rollouts):
        new = [[(step, group, i) for i in range(size)] for group, size in enumerate(sizes)]
        buffer.extend(episode(name, name[1]) for group in new for name in group)
        groups += new
    suffixes = ([name for group in groups[start:] for name in group] for start in range(len(groups) + 1))
    expected = next(suffix for suffix in suffixes if len(suffix) <= capacity)
    assert names(buffer) == expected
    assert len(buffer) == len(expected)
    # Group 0 of one rollout is not group 0 of the next.
    pairs = {(trajectory.group, trajectory.info["name"][:2]) for trajectory in buffer}
    assert len(pairs) == len({new for new, _ in pairs}) == len({old for _, old in pairs})


def filled(seed=0):
    buffer = ReplayBuffer(20, seed=seed)
    buffer.extend(episode(i, i % 4) for i in range(10))
    return buffer


def test_samples_are_seeded_distinct_and_uniform():
    assert names(filled().sample(6)) == names(filled().sample(6)) != names(filled(seed=1).sample(6))
    buffer = filled()
    draws = [names(buffer.sample(3)) for _ in range(2000)]
    assert all(len(set(draw)) == 3 for draw in draws)
    counts = Counter(name for draw in draws for name in draw)
    assert all(abs(counts[name] - 600) < 90 for name in range(10))


def test_groups_come_whole():
    buffer = filled()
    for _ in range(10):
        drawn = names(buffer.sample(2, groups=True))
        chosen = {name % 4 for name in drawn}
        assert len(chosen) == 2
        assert sorted(drawn) == [name for name in range(10) if name % 4 in chosen]


def test_one_stale_turn_takes_its_group_along():
    buffer = ReplayBuffer(10)
    buffer.extend([episode("a", 0, 3), episode("b", 1, 2, 5), episode("c", 1, 5), episode("d", 2, 4, 5)])
    assert (buffer.drop_stale(5, 3), names(buffer)) == (0, ["a", "b", "c", "d"])
    assert (buffer.drop_stale(5, 2), names(buffer)) == (2, ["a", "d"])
    assert (buffer.drop_stale(5, 0), names(buffer)) == (2, [])


def test_bad_input_is_named_and_changes_nothing():
    buffer = filled()
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        ReplayBuffer(0)
    with pytest.raises(ValueError, match="a group of 21"):
        buffer.extend([episode("x", 0), *[episode("y", 1)] * 21])
    with pytest.raises(TypeError, match="item 1 must be a Trajectory"):
        buffer.extend([episode("x", 0), {}])
    with pytest.raises(ValueError, match="5 groups: the buffer holds 4"):
        buffer.sample(5, groups=True)
    with pytest.raises(TypeError, match="count must be an integer"):
        buffer.sample(1.5)
    assert list(buffer) == list(filled())
