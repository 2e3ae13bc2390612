"""The records that pass between layers: problem -> trajectory -> packed batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, Self

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]


class Sampler(Protocol):
    """A model that replies, for the layers that know nothing of the engine. Any thread may call it."""

    def __call__(self, prompt: Prompt, seed: int | None = None) -> str: ...


@dataclass(frozen=True)
class Problem:
    """What an episode starts from: one row of a data set, an environment's seed, or both."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)  # reward functions receive these by name
    source: str = ""  # where it came from, for error messages: "train.csv, line 7"
    seed: int | None = None


class Action(str):
    """The text of a turn, which also knows the tokens that were sampled for it."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    context_ids: Sequence[int]  # all that the policy saw before them
    cut_off: bool  # by the token limit

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        logprobs: Sequence[float] = (),
        context_ids: Sequence[int] = (),
        cut_off: bool = False,
    ) -> Self:
        self = super().__new__(cls, text)
        self.token_ids, self.logprobs = token_ids, logprobs
        self.context_ids, self.cut_off = context_ids, cut_off
        return self


@dataclass(frozen=True)
class Turn:
    """One stretch of tokens that the policy sampled: `token_ids[start:end]` of its trajectory."""

    start: int
    end: int
    reward: float | None  # None: it could not be scored, which is not a reward of 0
    policy_version: int = 0


@dataclass(frozen=True)
class Trajectory:
    """One episode. Its token ids are the truth: its text is never tokenised again.

    Where the history was rewritten, a branch begins: a whole new context, which sees nothing before it.
    """

    token_ids: list[int]
    turns: list[Turn]
    logprobs: list[float]  # the sampler's, one for each action
    group: int  # episodes of one problem share this
    terminated: bool = True  # False if a limit cut it short
    info: Mapping[str, Any] = field(default_factory=dict)  # for the episode log
    branches: Sequence[int] = ()  # where in `token_ids` each context after the first begins

    @property
    def actions(self) -> list[int]:
        """The positions of the sampled tokens."""
        return [position for turn in self.turns for position in range(turn.start, turn.end)]

    @property
    def reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if rewards else None

    def sequences(self) -> list[tuple[list[int], list[int]]]:
        """Each branch as the model saw it: its token ids, and the positions of the actions in them."""
        actions = self.actions
        return [
            (self.token_ids[start:end], [position - start for position in actions if start <= position < end])
            for start, end in itertools.pairwise([0, *self.branches, len(self.token_ids)])
        ]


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
    layout: Tensor  # [B, L]: the target of each episode's each action, or -1 past its last
    members: list[int]  # [B]: which of the episodes given to the packer these are
