"""The token ids of one episode. They only ever grow; a rewritten history starts a new branch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastrl.chat.calls import Tools, parse_calls
from fastrl.chat.format import ChatFormat, Written
from fastrl.chat.messages import continued
from fastrl.chat.template import shared_length, warn
from fastrl.types import Message, Prompt, Trajectory, Turn

_ENDING = 256  # characters after an action in which its end is looked for


class Piece(NamedTuple):
    """An observation or an action of the current branch."""

    text: str  # as the next context spells it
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
        self._routing: list[Any] = [None]  # of each branch
        self.prompt = ""  # the last context, as text
        self._asked: tuple[Prompt, Tools] = ("", ())
        self._continued = False  # whether that context ended in a reply that was to be continued
        self._said: Message | None = None  # the last action, until a context has shown it

    @property
    def context(self) -> list[int]:
        """What the policy sees now."""
        return self.token_ids[self.branches[-1] if self.branches else 0 :]

    def fork(self, chat_format: ChatFormat | None = None) -> "Transcript":
        """A copy that goes on by itself, in another format if one is given."""
        other = copy.copy(self)
        vars(other).update({name: value[:] for name, value in vars(self).items() if isinstance(value, list)})
        other._format = chat_format or self._format
        return other

    def observe(self, context: Prompt, tools: Tools = (), *, begun: bool | None = None) -> None:
        """Takes the whole context, and tokenises only what follows the part that is known already.

        A reply at the end of the first context is continued. A later one is the policy's own, and is over.
        `begun` decides that for any context.
        """
        begun = not self.turns if begun is None else begun
        text = self._format.render(context, tools, begun=begun)
        self._recognise(text)
        self._see(text, rendered=not isinstance(context, str))
        self.prompt, self._asked = text, (context, tools)
        self._continued = begun and self._format.begun(context) is not None

    def act(
        self,
        text: str,
        ids: Sequence[int],
        logprobs: Sequence[float],
        version: int = 0,
        message: Message | None = None,
        routing: Any = None,
    ) -> None:
        """`message` is the reply as later contexts hold it, if that is not simply `text` as the content."""
        self.turns.append(Turn(len(self.token_ids), len(self.token_ids) + len(ids), None, version))
        self.logprobs += logprobs
        if routing is not None:
            self._routing[-1] = routing
        self._add(Piece(text, list(ids), is_action=True))
        self._said = message or {"role": "assistant", "content": text}

    def recite(self, context: Prompt, reply: Message | str, tools: Tools = ()) -> None:
        """Adds a reply that was written, not sampled, as the template writes it after this context.

        A string continues a reply at the end of the first context.
        """
        chat = self._format
        if isinstance(context, str):
            text = reply if isinstance(reply, str) else reply["content"]
            written = Written(context, *chat.ended(text, context))
        elif not isinstance(reply, str):
            written = chat.write(context, reply, tools)
        elif not self.turns and (begun := chat.begun(context)):
            written = chat.write(context[:-1], continued(begun, reply), tools)
            whole = written.prompt + written.text
            start = shared_length(chat.render(context, tools), whole)
            written = written._replace(prompt=whole[:start], text=whole[start:])
        else:
            written = chat.write(context, {"role": "assistant", "content": reply}, tools)
        if written.unprompted:
            warn(
                f"the chat template ends a prompt with {written.unprompted!r}, but writes some "
                "replies without it. They are trained as it writes them, and not as they would be prompted: "
                "give them reasoning, or set enable_thinking in chat_template_kwargs to suit the data"
            )
        self._see(written.prompt, rendered=not isinstance(context, str))
        ids = chat.encode(written.text, follows=True) + written.end
        self.act(written.text, ids, [0.0] * len(ids))
        self._said = None

    def pay(self, reward: float | None) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=reward)

    def forfeit(self) -> None:
        self.turns = [replace(turn, reward=None) for turn in self.turns]

    def cut(self, length: int) -> None:
        """Shortens the last observation until the context is this long, or the observation is gone."""
        start = self.branches[-1] if self.branches else 0
        del self.token_ids[max(start + length, self.turns[-1].end if self.turns else 0) :]

    def trajectory(self, group: int, terminated: bool, info: Mapping[str, Any]) -> Trajectory:
        routing = (*self._routing,) if any(part is not None for part in self._routing) else ()
        return Trajectory(
            self.token_ids, self.turns, self.logprobs, group, terminated, info, (*self.branches,), routing
        )

    def _see(self, text: str, rendered: bool) -> None:
        kept, rest = self._match(text)
        if kept < len(self._pieces):
            del self._pieces[kept:]
            self.branches.append(len(self.token_ids))
            self._routing.append(None)
            self.token_ids += [token for piece in self._pieces for token in piece.ids]
        new = rest[self._ends(-1, rest) :] if self._pieces and self._pieces[-1].is_action else rest
        self._add(Piece(rest, self._format.encode(new, rendered=rendered, follows=bool(self._pieces))))
        if not self.context:
            raise ValueError("the observation is empty")

    def _recognise(self, text: str) -> None:
        """Finds the last action in `text`, where the template has written it in a spelling of its own.

        The sampled ids then stand for that spelling, so a call with other spaces starts no branch.
        """
        said, self._said = self._said, None
        (context, tools), chat = self._asked, self._format
        if said is None or isinstance(context, str) or not text.startswith(self.prompt):
            return
        action, at = self._pieces[-1], len(self.prompt)
        ended = any(token in chat.stop_ids for token in action.ids[-1:])
        if ended and text.startswith(chat.tokenizer.decode(action.ids), at):
            self._pieces[-1] = action._replace(text=chat.tokenizer.decode(action.ids[:-1]))
        elif (ended or (tools and parse_calls(action.text, tools))) and not self._continued:
            written = chat.write(context, said, tools)
            if written.prompt == self.prompt and written.text and text.startswith(written.text, at):
                self._pieces[-1] = action._replace(text=written.text)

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
            # Nothing matches anywhere, and a template may end an earlier turn with another token.
            if found is not None and piece.is_action and (not found or self._ends_turn(piece)):
                end = at + len(found)
                found = found if self._ends(index, text[end : end + _ENDING]) else None
            if found is None:
                # The action before may match by chance, as the start of a longer one.
                if index and self._pieces[index - 1].is_action and not self._ends(index - 1, text[at:]):
                    return index - 1, text[before:]
                return index, text[at:]
            before, at = at, at + len(found)
        return len(self._pieces), text[at:]

    def _ends_turn(self, action: Piece) -> bool:
        return any(map(self._format.writes, action.ids[-1:]))

    def _ends(self, index: int, rest: str) -> int:
        """How much of `rest` is an end-of-turn token or stop string that this action's ids hold already."""
        action, decode = self._pieces[index], self._format.tokenizer.decode
        if self._ends_turn(action) and rest.lstrip().startswith(ending := decode(action.ids[-1:])):
            return rest.index(ending) + len(ending)
        said = decode(action.ids)
        if not said.startswith(action.text):  # the text lacks a special token that was sampled within it
            last = [token for token in action.ids[-1:] if token in self._format.special_ids]
            said = decode(action.ids, skip_special_tokens=True) + decode(last)
        ending = said[len(action.text) :] if said.startswith(action.text) else decode(action.ids[-1:])
        if not ending or not (rest.startswith(ending) or rest.lstrip(" ").startswith(ending)):
            return 0
        end = rest.index(ending) + len(ending)
        return 0 if self._format.splits_special(rest, end) else end
