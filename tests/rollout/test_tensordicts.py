import dataclasses
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.rollout.tensordicts import from_tensordict, to_tensordict
from fastrl.types import Trajectory, Turn

pytest.importorskip("torchrl", reason="torchrl is not installed: run tests/peers.sh")

from torchrl.data import LazyStackStorage, LazyTensorStorage, TensorDictReplayBuffer

FORKED = Trajectory(
    token_ids=[5, 6, 0, 8, 9, 10, 11],
    turns=[Turn(2, 4, 0.1, 3), Turn(6, 7, None, 4)],
    logprobs=[-0.1, -0.2, -0.3],
    group=1,
    terminated=False,
    info={"rewards": {"a": [1, None]}, "prompt": [{"role": "user", "content": "hi"}]},
    branches=(4,),
)
SHORT = Trajectory([7, 8], [Turn(1, 2, 0.0)], [-1.5], 0)


@st.composite
def trajectories(draw):
    tokens = draw(st.lists(st.integers(0, 9), max_size=10))
    places = st.lists(st.integers(0, len(tokens)), max_size=6).map(sorted)
    bounds, floats = draw(places), st.floats(allow_nan=False)
    turns = [
        Turn(start, end, draw(st.none() | floats), draw(st.integers(0, 9)))
        for start, end in zip(bounds[::2], bounds[1::2], strict=False)
    ]
    logprobs = [draw(floats) for turn in turns for _ in range(turn.start, turn.end)] * draw(st.booleans())
    info = draw(st.sampled_from([{}, {"a": None}, FORKED.info]))
    return Trajectory(
        tokens, turns, logprobs, draw(st.integers(0, 3)), draw(st.booleans()), info, tuple(draw(places))
    )


@settings(max_examples=30)
@given(st.lists(trajectories(), min_size=1, max_size=3))
def test_round_trip(episodes):
    data = to_tensordict(episodes, pad_id=3)
    assert from_tensordict(data) == episodes
    assert from_tensordict(data[-1]) == episodes[-1:]


def test_the_round_trip_covers_every_field():
    assert [len(dataclasses.fields(kind)) for kind in (Trajectory, Turn)] == [8, 4]
    routed = dataclasses.replace(SHORT, routing=(np.array([[[3, 1]]]),))  # which == does not compare
    data = to_tensordict([routed, SHORT])
    assert [[x.tolist() for x in t.routing] for t in from_tensordict(data)] == [[[[[3, 1]]]], []]
    assert from_tensordict(data.exclude("routing")) == [SHORT, SHORT]


def test_layout():
    data = to_tensordict([FORKED, SHORT], pad_id=99)
    assert data["token_ids"].tolist() == [[5, 6, 0, 8, 9, 10, 11], [7, 8, 99, 99, 99, 99, 99]]
    assert data["attention_mask"].tolist() == [[1] * 7, [1, 1, 0, 0, 0, 0, 0]]
    assert data["action_mask"].tolist() == [[0, 0, 1, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0, 0]]
    assert data["logprobs"][0].tolist() == [0, 0, -0.1, -0.2, 0, 0, -0.3]
    assert data["position_ids"][0].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert data["branch_ids"][0].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert data["turns", "reward"].tolist() == [[0.1, 0], [0, 0]]
    assert data["turns", "scored"].tolist() == [[1, 0], [1, 0]]
    assert data["turns", "mask"].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("storage", "sizes"), [(LazyTensorStorage, {"max_tokens": 8, "max_turns": 3}), (LazyStackStorage, {})]
)
def test_in_torchrls_replay_buffer(storage, sizes):
    torch.manual_seed(0)
    buffer = TensorDictReplayBuffer(storage=storage(10))
    buffer.extend(to_tensordict([SHORT, SHORT], **sizes))
    buffer.extend(to_tensordict([FORKED], **sizes))
    sample = buffer.sample(12)
    expected = [[SHORT, SHORT, FORKED][index] for index in sample["index"].flatten()]
    assert FORKED in expected
    assert from_tensordict(sample) == expected


def test_bad_input_is_named(monkeypatch):
    for change, message in [
        ({"logprobs": [-1.0]}, "trajectory 1 has 1 log-probs for 3 actions"),
        ({"token_ids": [1] * 6}, "turns of trajectory 1"),
        ({"branches": (4, 2)}, "branches of trajectory 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_tensordict([SHORT, dataclasses.replace(FORKED, **change)])
    with pytest.raises(ValueError, match="max_tokens is 6, but trajectory 1 has 7"):
        to_tensordict([SHORT, FORKED], max_tokens=6)
    with pytest.raises(ValueError, match="no trajectories"):
        to_tensordict([])
    with pytest.raises(ValueError, match="action_mask"):
        from_tensordict(to_tensordict([SHORT]).exclude("action_mask"))
    monkeypatch.setitem(sys.modules, "tensordict", None)
    with pytest.raises(ImportError, match=r"pip install '.\[torchrl\]'"):
        to_tensordict([SHORT])
