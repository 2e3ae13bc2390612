"""Trajectories as a padded TensorDict, and back."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrl.types import Trajectory, Turn

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase


def to_tensordict(
    trajectories: Iterable[Trajectory],
    *,
    pad_id: int = 0,
    max_tokens: int | None = None,
    max_turns: int | None = None,
) -> TensorDict:
    """Makes a row of each trajectory, right-padded to the longest or to `max_tokens` and `max_turns`.

    Rewards and log-probs are float64, so that they come back as they were.
    """
    try:
        from tensordict import NonTensorData, NonTensorStack, TensorDict
    except ImportError as error:
        raise ImportError("to_tensordict needs tensordict: pip install '.[torchrl]'") from error

    episodes = list(trajectories)
    if not episodes:
        raise ValueError("there are no trajectories to convert")
    for index, episode in enumerate(episodes):
        _check(index, episode)
    length = _width("max_tokens", max_tokens, [len(episode.token_ids) for episode in episodes])
    depth = _width("max_turns", max_turns, [len(episode.turns) for episode in episodes])

    def by_turn(read: Any, dtype: torch.dtype) -> Tensor:
        return _padded([[read(turn) for turn in episode.turns] for episode in episodes], depth, dtype)

    action_mask = torch.zeros(len(episodes), length, dtype=torch.bool)
    logprobs = torch.zeros(len(episodes), length, dtype=torch.float64)
    for row, episode in enumerate(episodes):
        action_mask[row, episode.actions] = True
        if episode.logprobs:
            logprobs[row, episode.actions] = torch.tensor(episode.logprobs, dtype=torch.float64)
    lengths = [[len(ids) for ids, _ in episode.sequences()] for episode in episodes]
    fields = {
        "token_ids": _padded([episode.token_ids for episode in episodes], length, torch.long, pad_id),
        "attention_mask": _padded([[True] * sum(row) for row in lengths], length, torch.bool),
        "action_mask": action_mask,
        "logprobs": logprobs,
        "position_ids": _padded([[p for n in row for p in range(n)] for row in lengths], length, torch.long),
        "branch_ids": _padded(
            [[branch for branch, n in enumerate(row) for _ in range(n)] for row in lengths],
            length,
            torch.long,
        ),
        "turns": {
            "mask": by_turn(lambda turn: True, torch.bool),
            "start": by_turn(lambda turn: turn.start, torch.long),
            "end": by_turn(lambda turn: turn.end, torch.long),
            "reward": by_turn(lambda turn: turn.reward or 0.0, torch.float64),
            "scored": by_turn(lambda turn: turn.reward is not None, torch.bool),
            "policy_version": by_turn(lambda turn: turn.policy_version, torch.long),
        },
        "group": torch.tensor([episode.group for episode in episodes]),
        "terminated": torch.tensor([episode.terminated for episode in episodes], dtype=torch.bool),
        "num_branches": torch.tensor([len(row) for row in lengths]),
        "has_logprobs": torch.tensor([bool(episode.logprobs) for episode in episodes]),
        "info": NonTensorStack(*(NonTensorData(dict(episode.info)) for episode in episodes)),
        "routing": NonTensorStack(*(NonTensorData({"by_branch": episode.routing}) for episode in episodes)),
    }
    return TensorDict(fields, batch_size=[len(episodes)])


def from_tensordict(data: TensorDictBase) -> list[Trajectory]:
    """Inverts `to_tensordict`, also after indexing, stacking or a trip through a buffer."""
    if data.batch_dims:
        return [trajectory for row in data.unbind(0) for trajectory in from_tensordict(row)]
    try:
        return [_trajectory(data)]
    except KeyError as error:
        raise ValueError(f"this TensorDict is not laid out as to_tensordict does it: {error}") from None


def _trajectory(row: TensorDictBase) -> Trajectory:
    def kept(key: Any, mask: Any) -> list[Any]:
        return list(row[key][row[mask]].tolist())

    names = ("start", "end", "reward", "scored", "policy_version")
    columns = zip(*(kept(("turns", name), ("turns", "mask")) for name in names), strict=True)
    branch_ids = kept("branch_ids", "attention_mask")
    return Trajectory(
        token_ids=kept("token_ids", "attention_mask"),
        turns=[Turn(start, end, reward if scored else None, v) for start, end, reward, scored, v in columns],
        logprobs=kept("logprobs", "action_mask") if row["has_logprobs"] else [],
        group=int(row["group"]),
        terminated=bool(row["terminated"]),
        info=row["info"],
        branches=tuple(bisect.bisect_left(branch_ids, b) for b in range(1, int(row["num_branches"]))),
        routing=row["routing"]["by_branch"] if "routing" in row else (),  # release 0.2 had none
    )


def _check(index: int, episode: Trajectory) -> None:
    if not isinstance(episode, Trajectory):
        raise TypeError(f"item {index} must be a Trajectory, not {type(episode).__name__}")
    turns = [bound for turn in episode.turns for bound in (turn.start, turn.end)]
    for what, bounds in (("turns", turns), ("branches", episode.branches)):
        if any(a > b for a, b in itertools.pairwise([0, *bounds, len(episode.token_ids)])):
            raise ValueError(f"the {what} of trajectory {index} are out of order or reach past its tokens")
    if len(episode.logprobs) not in (0, len(episode.actions)):
        raise ValueError(
            f"trajectory {index} has {len(episode.logprobs)} log-probs for {len(episode.actions)} actions"
        )


def _width(name: str, limit: int | None, sizes: list[int]) -> int:
    most = max(sizes)
    if limit is not None and most > limit:
        raise ValueError(f"{name} is {limit}, but trajectory {sizes.index(most)} has {most}")
    return most if limit is None else limit


def _padded(rows: Sequence[Sequence[Any]], width: int, dtype: torch.dtype, fill: int = 0) -> Tensor:
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype)
