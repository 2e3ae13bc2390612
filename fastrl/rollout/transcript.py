"""The token ids of one episode. They only ever grow; a rewritten history starts a new branch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastrl.rollout.chat_format import ChatFormat, Tools
from fastrl.types import Prompt, Trajectory, Turn


class Piece(NamedTuple):
    """An observation or an action of the current branch."""

    text: str  # as the environment was told it
    ids: list[int]
    is_action: bool = False


class Transcript:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._pieces: list[Piece] = []
        self.token_ids: list[int] = []
        self.turns: list[Turn] = []
        self.logprobs: list[float] = []
        self.branches: list[int] = []

    @property
    def context(self) -> list[int]:
        """What the policy sees now."""
        return self.token_ids[self.branches[-1] if self.branches else 0 :]

    def observe(self, context: Prompt, tools: Tools = ()) -> None:
        """Takes the whole context, and tokenises only what follows the part that is known already."""
        kept, rest = self._match(self._format.render(context, tools))
        if kept < len(self._pieces):
            del self._pieces[kept:]
            self.branches.append(len(self.token_ids))
            self.token_ids += [token for piece in self._pieces for token in piece.ids]
        new = rest[self._ends(-1, rest) :] if self._pieces and self._pieces[-1].is_action else rest
        self._add(Piece(rest, self._format.encode(new, follows=bool(self._pieces))))
        if not self.context:
            raise ValueError("the observation is empty")

    def act(self, text: str, ids: Sequence[int], logprobs: Sequence[float], version: int = 0) -> None:
        self.turns.append(Turn(len(self.token_ids), len(self.token_ids) + len(ids), None, version))
        self.logprobs += logprobs
        self._add(Piece(text, list(ids), is_action=True))

    def recite(self, text: str) -> None:
        """An action that was written, not sampled: a demonstration."""
        ids = self._format.encode(text, follows=True) + self._format.end_of_turn
        self.act(text, ids, [0.0] * len(ids))

    def pay(self, reward: float | None) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=reward)

    def forfeit(self) -> None:
        self.turns = [replace(turn, reward=None) for turn in self.turns]

    def cut(self, length: int) -> None:
        """Shortens the last observation until the context is this long, or the observation is gone."""
        start = self.branches[-1] if self.branches else 0
        del self.token_ids[max(start + length, self.turns[-1].end if self.turns else 0) :]

    def trajectory(self, group: int, terminated: bool, info: Mapping[str, Any]) -> Trajectory:
        return Trajectory(
            self.token_ids, self.turns, self.logprobs, group, terminated, info, (*self.branches,)
        )

    def _add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self.token_ids += piece.ids

    def _match(self, text: str) -> tuple[int, str]:
        """How many pieces `text` begins with, and what follows them."""
        before = at = 0
        for index, piece in enumerate(self._pieces):
            # Many templates trim a reply. The model saw it untrimmed, and that is no reason to start again.
            forms = (piece.text, piece.text.strip()) if piece.is_action else (piece.text,)
            found = next((form for form in forms if text.startswith(form, at)), None)
            if found is None or (piece.is_action and not found and not self._ends(index, text[at:])):
                # The action before may match by chance, as the start of a longer one.
                if index and self._pieces[index - 1].is_action and not self._ends(index - 1, text[at:]):
                    return index - 1, text[before:]
                return index, text[at:]
            before, at = at, at + len(found)
        return len(self._pieces), text[at:]

    def _ends(self, index: int, rest: str) -> int:
        """How much of `rest` is an end-of-turn token or stop string that this action's ids hold already."""
        action, decode = self._pieces[index], self._format.tokenizer.decode
        said = decode(action.ids)
        if not said.startswith(action.text):  # the text lacks a special token that was sampled within it
            last = [token for token in action.ids[-1:] if token in self._format.special_ids]
            said = decode(action.ids, skip_special_tokens=True) + decode(last)
        ending = said[len(action.text) :] if said.startswith(action.text) else decode(action.ids[-1:])
        if not ending or not (rest.startswith(ending) or rest.lstrip(" ").startswith(ending)):
            return 0
        end = rest.index(ending) + len(ending)
        return 0 if self._format.splits_special(rest, end) else end
