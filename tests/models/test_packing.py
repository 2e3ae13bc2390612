import sys

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from models.episodes import episode

from fastrl.models.packing import pack
from fastrl.models.pass_memory import PassMemory
from fastrl.types import Trajectory, Turn

# Two ids and short parts, so that duplicates and prefixes of one another are common.
part = st.lists(st.integers(0, 1), max_size=4)
episodes = st.builds(
    lambda prompt, rest, group: episode([0, *prompt], *rest, group=group),
    part,
    st.lists(part, max_size=5),
    st.integers(0, 2),
)


def seen_by(batch, row):
    return [key for key in range(row + 1) if row < batch.subtree_end[key]]


def prefixes(trajectories):
    return {tuple(t.token_ids[: end + 1]) for t in trajectories if t.actions for end in range(t.actions[-1])}


@settings(max_examples=80)
@given(st.lists(episodes, max_size=8), st.integers(1, 60))
def test_each_action_is_predicted_from_exactly_its_prefix(trajectories, budget):
    batches = list(pack(trajectories, budget))
    members = [member for batch in batches for member in batch.members]
    assert sorted(members) == [i for i, trajectory in enumerate(trajectories) if trajectory.actions]
    for batch in batches:
        assert len(batch.tokens) <= budget or len(batch.members) == 1
        used = set()
        for member, line in zip(batch.members, batch.layout.tolist(), strict=True):
            ids, actions = trajectories[member].token_ids, trajectories[member].actions
            assert line[len(actions) :] == [-1] * (len(line) - len(actions))
            for action, target in zip(actions, line, strict=False):
                rows = seen_by(batch, int(batch.target_rows[target]))
                assert batch.tokens[rows].tolist() == ids[:action]
                assert batch.positions[rows].tolist() == list(range(action))
                assert batch.target_tokens[target] == ids[action]
                used.update(rows)
        assert len(used) == len(batch.tokens)
        assert set(batch.layout.flatten().tolist()) - {-1} == set(range(len(batch.target_rows)))


@settings(max_examples=50)
@given(st.lists(episodes, max_size=8), st.integers(1, 60))
def test_a_group_that_fits_stays_whole_and_holds_each_prefix_once(trajectories, budget):
    batches = list(pack(trajectories, budget))
    for group in {trajectory.group for trajectory in trajectories if trajectory.actions}:
        own = [trajectory for trajectory in trajectories if trajectory.group == group]
        if len(prefixes(own)) <= budget:
            assert sum(any(trajectories[i].group == group for i in batch.members) for batch in batches) == 1
            assert [len(batch.tokens) for batch in pack(own, budget)] == [len(prefixes(own))]


def test_a_prompt_appears_once_for_its_group_however_groups_interleave():
    prompts = [[5] * 30, [6] * 20]
    trajectories = [episode(prompts[i % 2], [10 + i] * 4, group=i % 2) for i in range(8)]
    assert [len(batch.tokens) for batch in pack(trajectories, 1000)] == [30 + 20 + 8 * 3]
    assert [len(batch.tokens) for batch in pack(trajectories, 45)] == [30 + 4 * 3, 20 + 4 * 3]


DEEP = PassMemory(layers=30, kept=19_000, input=2300, temporary=25_000)


def group_of(count, prompt, answer):
    return [episode([5] * prompt, [10 + i] * answer) for i in range(count)]


@pytest.mark.parametrize(
    ("count", "prompt", "answer"),
    [(8, 896, 16), (8, 1000, 16), (8, 4096, 64), (8, 1000, 256), (16, 10_000, 2000)],
)
def test_a_long_prompt_appears_once_whatever_the_budget(count, prompt, answer):
    (batch,) = pack(group_of(count, prompt, answer), 1024, memory=DEEP)
    assert len(batch.tokens) == prompt + count * (answer - 1)
    assert (batch.recomputed_layers > 0) == (len(batch.tokens) > 1024)


def test_a_short_prompt_is_computed_again_rather_than_any_layer():
    batches = list(pack(group_of(8, 20, 256), 1024, memory=DEEP))
    assert [(len(batch.members), batch.recomputed_layers) for batch in batches] == [(3, 0), (3, 0), (2, 0)]


@given(st.lists(episodes, max_size=12), st.integers(1, 30), st.sampled_from([DEEP, PassMemory(padded=True)]))
def test_every_model_packs_every_episode_once_and_within_its_limit(trajectories, budget, memory):
    batches = list(pack(trajectories, budget, memory=memory))
    assert sorted(i for batch in batches for i in batch.members) == [
        i for i, t in enumerate(trajectories) if t.actions
    ]
    for batch in batches:
        longest = int(batch.positions.max()) + 1
        if memory.padded:
            assert len(batch.members) * longest <= budget or len(batch.members) == 1
        else:
            assert len(batch.tokens) <= memory.most_tokens(budget, longest)
    assert len(list(pack(trajectories, budget, memory=memory, whole=True))) == bool(batches)


def lines_run(trajectories, budget):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if "fastrl" in frame.f_code.co_filename else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        list(pack(trajectories, budget))
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("budget", [100, 10**6])
@pytest.mark.parametrize("groups", [1, 1000])
def test_work_grows_linearly(budget, groups):
    def work(count, length):
        prompt, *completions = tiny.prompts(*[length] * (count + 1))
        return lines_run([episode(prompt, c, group=i % groups) for i, c in enumerate(completions)], budget)

    base = work(16, 16)
    assert work(128, 16) < 10 * base
    assert work(16, 128) < 10 * base


@pytest.mark.parametrize(
    ("tokens", "turns", "message"),
    [
        ([5, 6], [(0, 2)], "begins with an action"),
        ([5, 6], [(1, 3)], "past its tokens"),
        ([5, 6, 7, 8], [(1, 3), (2, 4)], "overlap"),
        ([5, 6, 7, 8], [(3, 4), (1, 2)], "out of order"),
        ([5, -100], [(1, 2)], "negative token id -100"),
    ],
)
def test_a_malformed_trajectory_is_named(tokens, turns, message):
    bad = Trajectory(tokens, [Turn(*turn, 0.0) for turn in turns], [], 0)
    with pytest.raises(ValueError, match=f"trajectory 1 .*{message}"):
        list(pack([episode([5], [6]), bad], 100))
