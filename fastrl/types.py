"""The records that pass between layers: problem -> trajectory -> packed batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]


@dataclass(frozen=True)
class Problem:
    """One row of a data set."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)  # reward functions receive these by name
    source: str = ""  # where it came from, for error messages: "train.csv, line 7"


@dataclass(frozen=True)
class Turn:
    """One stretch of tokens that the policy sampled: `token_ids[start:end]` of its trajectory."""

    start: int
    end: int
    reward: float | None  # None: it could not be scored, which is not a reward of 0
    policy_version: int = 0


@dataclass(frozen=True)
class Trajectory:
    """One episode. Its token ids are the truth: its text is never tokenised again."""

    token_ids: list[int]
    turns: list[Turn]
    logprobs: list[float]  # the sampler's, one for each action
    group: int  # episodes of one problem share this
    terminated: bool = True  # False if a limit cut it short
    info: Mapping[str, Any] = field(default_factory=dict)  # for the episode log

    @property
    def actions(self) -> list[int]:
        """The positions of the sampled tokens."""
        return [position for turn in self.turns for position in range(turn.start, turn.end)]

    @property
    def reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if rewards else None


@dataclass(frozen=True)
class PackedBatch:
    """Sequences as a forest, depth first, so that what they have in common appears once.

    Token q sees token k when k <= q < subtree_end[k].
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T] int32
    subtree_end: Tensor  # [T] int32
    target_rows: Tensor  # [N]: the hidden state of this token ...
    target_tokens: Tensor  # [N]: ... predicts this id
    layout: Tensor  # [B, L]: the target of each sequence's each action, or -1 past its last
    members: list[int]  # [B]: which of the sequences given to the packer these are
