"""The records that pass between layers: problem -> trajectory -> packed batch."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, Self

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Message = dict[str, Any]
Prompt = str | list[Message]


class Sampler(Protocol):
    """A model that replies, for the layers that know nothing of the engine. Any thread may call it."""

    def __call__(self, prompt: Prompt, seed: int | None = None) -> str: ...


class Surrogate(Protocol):
    """An objective in place of PPO's. It returns each token's loss, and whether the token was clipped."""

    def __call__(
        self, logp: Tensor, old_logp: Tensor, advantages: Tensor, clip: float, clip_high: float, /
    ) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Problem:
    """What an episode starts from: one row of a data set, an environment's seed, or both."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)  # reward functions receive these by name
    source: str = ""  # where it came from, for error messages: "train.csv, line 7"
    seed: int | None = None
    system: str | None = None  # the row's own system prompt, which takes the place of the run's
    tools: Sequence[Mapping[str, Any]] = ()  # schemas that the chat template shows to the model


class Action(str):
    """The text of a turn, which also knows the tokens that were sampled for it.

    It has `token_ids`, `logprobs`, `context_ids` (all that the policy saw) and `cut_off`.
    """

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
    """Every context stands here end to end. A truncated episode ends with its last observation."""
    turns: list[Turn]
    logprobs: list[float]
    """The sampler gave these, one for each action."""
    group: int
    """The episodes of one problem share this."""
    terminated: bool = True
    """It is false if a limit cut the episode short."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """It holds `prompt` and `completion`, and any `success`, `metrics`, `overflow` or `error`."""
    branches: Sequence[int] = ()
    """Each context after the first begins at one of these places in `token_ids`."""
    routing: Sequence[np.ndarray | None] = field(default=(), repr=False, compare=False)
    """Each branch has the `Completion.routing` of its last turn, if the sampler had experts."""

    @classmethod
    def of(cls, prompt_ids: Sequence[int], action_ids: Sequence[int], group: int = 0) -> Self:
        """Returns an episode whose actions are given and not sampled, for a learner to score or train on."""
        ids = [*prompt_ids, *action_ids]
        return cls(ids, [Turn(len(prompt_ids), len(ids), None)], [], group)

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
        actions, results = self.actions, []
        for start, end in itertools.pairwise([0, *self.branches, len(self.token_ids)]):
            own = actions[bisect.bisect_left(actions, start) : bisect.bisect_left(actions, end)]
            results.append((self.token_ids[start:end], [position - start for position in own]))
        return results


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
    recomputed_layers: int = 0  # so many of the first keep only their input, so that a large batch fits
    routing: Tensor | None = None  # [T, layers, k] int16: the experts that the sampler chose, or -1
    trunk: PackedBatch | None = None  # a prompt that it shares with its neighbours; see models/trunk.py
    left_out: int = 0  # the tokens of that prompt, unless this batch is the last one and holds them
