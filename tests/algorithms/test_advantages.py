import math
from statistics import fmean, stdev, variance

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrl.algorithms import ALGORITHMS
from fastrl.algorithms.experience import Experience, Turns
from fastrl.types import Trajectory, Turn

CENTRED = ["dr_grpo", "grpo", "rloo", "reinforce++", "dapo", "gspo"]


def advantages(name, rewards, groups=None, lengths=None, penalties=None, max_tokens=10):
    """One list for each episode, with a value for each of its tokens; an unscored episode has no tokens."""
    lengths = [0 if r is None else n for r, n in zip(rewards, lengths or [1] * len(rewards), strict=True)]
    mask = torch.arange(max_tokens) < torch.tensor(lengths)[:, None]
    batch = Experience(
        torch.tensor([math.nan if r is None else r for r in rewards], dtype=torch.float64),
        torch.tensor(groups or [0] * len(rewards)),
        mask,
        Turns(
            torch.tensor([[r or 0.0] for r in rewards], dtype=torch.float64), torch.tensor(lengths)[:, None]
        ),
        max_tokens,
        penalties=None if penalties is None else torch.tensor(penalties) * mask,
    )
    result = ALGORITHMS[name].advantages(batch).reshape(len(rewards), -1).expand(mask.shape)
    assert result.isfinite().all()
    return [row[:n].tolist() for row, n in zip(result, lengths, strict=True)]


def flat(rows):
    return [value for row in rows for value in row]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3]),
        *((name, [1.5, -0.5, -0.5, -0.5]) for name in ("grpo", "dapo", "gspo", "reinforce++")),
    ],
)
def test_one_success_in_four(name, expected):
    assert flat(advantages(name, [1, 0, 0, 0])) == pytest.approx(expected, abs=1e-5)


def test_dapo_takes_half_a_point_halfway_through_the_last_fifth():
    by_length = advantages("dapo", [1, 1, 1, 1], lengths=[3, 16, 18, 20], max_tokens=20)
    by_reward = advantages("grpo", [1, 1, 0.5, 0])
    assert [row[0] for row in by_length] == pytest.approx(flat(by_reward))


@pytest.mark.parametrize("name", [*CENTRED, "rebn"])
@pytest.mark.parametrize("reward", [0.1, 0.35, 1000.1])
def test_equal_rewards_give_advantages_of_exactly_zero(name, reward):
    for size in range(3, 17):
        for value in (reward, torch.tensor(reward).item()):
            assert flat(advantages(name, [value] * size)) == [0] * size


def test_a_missing_reward_is_left_out_of_the_baseline():
    result = advantages("dr_grpo", [1, 0, None, 1, None, None], groups=[0, 0, 0, 0, 1, 1])
    assert flat(result) == pytest.approx([1 / 3, -2 / 3, 1 / 3])


def oracle(name, rewards, groups, lengths, penalties):
    scored = [i for i, reward in enumerate(rewards) if reward is not None]
    if name == "reinforce++":
        returns = [rewards[i] - sum(penalties[i][t : lengths[i]]) for i in scored for t in range(lengths[i])]
        if len(set(returns)) < 2:
            return [0] * len(returns)
        return [(value - fmean(returns)) / math.sqrt(variance(returns) + 1e-8) for value in returns]
    shaped = {i: rewards[i] - sum(penalties[i][: lengths[i]]) for i in scored}
    if name == "dapo":
        shaped = {i: reward + min(0, -(lengths[i] - 8) / 2) for i, reward in shaped.items()}
    result = []
    for i, own in shaped.items():
        others = [reward for j, reward in shaped.items() if groups[j] == groups[i] and j != i]
        if not others:
            value = 0
        elif name == "rloo":
            value = own - fmean(others)
        else:
            value = (own - fmean([own, *others])) / (1 if name == "dr_grpo" else stdev([own, *others]) + 1e-6)
        result += [value] * lengths[i]
    return result


EIGHTHS = st.integers(-40, 40).map(lambda n: n / 8)
EPISODE = st.tuples(
    st.none() | EIGHTHS,
    st.sampled_from([7, 0, 300]),
    st.integers(1, 10),
    st.lists(EIGHTHS, min_size=10, max_size=10),
)


@pytest.mark.parametrize("name", CENTRED)
@given(episodes=st.lists(EPISODE, min_size=1, max_size=12), with_kl=st.booleans())
def test_advantages_match_plain_python(name, episodes, with_kl):
    rewards, groups, lengths, penalties = map(list, zip(*episodes, strict=True))
    penalties = penalties if with_kl and name in ("rloo", "reinforce++") else None
    expected = oracle(name, rewards, groups, lengths, penalties or [[0] * 10] * len(rewards))
    assert flat(advantages(name, rewards, groups, lengths, penalties)) == pytest.approx(expected, abs=1e-6)


def test_gdpo_is_blind_to_the_scale_of_each_reward_and_leaves_flat_groups_at_zero():
    def gdpo(scale):
        paid = [(0, 1, 0.3, 2), (0, 0, 0.5, 1), (0, 0, None, 7), (1, 0.1, 0.1, 0.1), (1, 0.1, 0.1, 0.1)]
        episodes = []
        for group, right, short, won in paid:
            info = {"rewards": {"right": right, "short": short and short * scale}, "env_reward": won}
            episodes.append(Trajectory([1, 2], [Turn(1, 2, 1.0)], [0.0], group, info=info))
        return ALGORITHMS["gdpo"].advantages(Experience.of(episodes, 1, reward_weights=[1, 0.5])).tolist()

    right, short, won = ([(x - fmean(xs)) / stdev(xs) for x in xs] for xs in ([1, 0, 0], [3, 5], [2, 1, 7]))
    total = [a + b / 2 + c for a, b, c in zip(right, [*short, 0], won, strict=True)] + [0, 0]
    for scale in (1, 1000):
        assert gdpo(scale) == pytest.approx([x / stdev(total) for x in total], abs=1e-3)
        assert gdpo(scale)[3:] == [0, 0]
