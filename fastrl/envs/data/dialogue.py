"""Prompts and answers in whichever form a row holds them: text, messages, or a written transcript."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastrl.envs.data import columns
from fastrl.envs.data.chat import is_chat, parse_list, read_messages
from fastrl.envs.data.tables import Table, check_depth, read_table
from fastrl.rewards.answers import Answer, as_messages, text_of
from fastrl.types import Message, Prompt

Cells = dict[str, Any]
_ONE_REPLY = re.compile(r"""\s*\{\s*["'](?:role|from)["']: ?["'](?:assistant|gpt)["']""")  # in a CSV cell
_SPEAKERS = {"Human": "user", "Assistant": "assistant", "System": "system"}


def open_table(path: Path, names: Sequence[str | None]) -> Table:
    """`names`: the columns that may be there, besides a prompt's."""
    known = {
        columns.fold(part) for name in (*columns.PROMPT_NAMES, *names) if name for part in name.split(",")
    }
    return read_table(path, lambda cell: columns.fold(cell) in known - {""})


def as_part(source: str, cell: Any) -> Answer:
    """Text or messages."""
    if isinstance(cell, dict):
        cell = [cell]
    elif isinstance(cell, str) and _ONE_REPLY.match(cell):
        cell = f"[{cell}]"
    if is_chat(cell):
        return read_messages(source, cell)
    if is_blank(cell):
        return ""
    if not isinstance(cell, str | int | float):
        raise ValueError(f"{source}: expected text or chat messages, not {cell!r:.60}")
    return str(cell)


def as_list(source: str, cell: Any, what: str) -> list[Any]:
    if is_blank(cell):
        return []
    items = parse_list(source, cell, what) if isinstance(cell, str) else cell
    if not isinstance(items, list):
        raise ValueError(f"{source}: {what} must be a list, not {items!r:.60}")
    check_depth(source, items)
    return items


def is_blank(cell: Any) -> bool:
    """Unlike a missing number: "NaN" and "#N/A" are things that a model can say."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def says_something(answer: Answer) -> bool:
    return any(m["role"] == "assistant" and text_of(m).strip() for m in as_messages(answer, "assistant"))


def from_transcript(part: Answer) -> Answer:
    """Text in which "Human:" and "Assistant:" take turns, as messages. All else stays as it is."""
    if not isinstance(part, str) or not part.lstrip().startswith(("Human:", "System:")):
        return part
    text = part.replace("\r\n", "\n").lstrip()
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    pieces = re.split(f"{gap}({'|'.join(_SPEAKERS)}):", gap + text)[1:]
    if not {"Human", "Assistant"} <= {*pieces[::2]}:
        return part
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": _SPEAKERS[speaker], "content": said.strip()} for speaker, said in turns]


class Context:
    """The columns that say what an answer responds to. A file need have none of them."""

    def __init__(self, file: str, names: Sequence[str], prompt_column: str | None) -> None:
        explicit = prompt_column is not None or columns.first_of(
            file, names, columns.PROMPT_NAMES, "--prompt-column"
        )
        self.names = columns.prompt_columns(file, names, prompt_column) if explicit else []
        others = [name for name in names if name not in self.names]
        self._system = columns.first_of(file, others, ("system", "system_prompt"))
        self._history = columns.first_of(file, others, ("history",))
        self._tools = columns.first_of(file, others, ("tools",))

    def prompt(self, source: str, cells: Cells) -> Prompt:
        """Empty if the row has none."""
        parts = [part for name in self.names if (part := as_part(source, cells.get(name)))]
        texts = [part for part in parts if isinstance(part, str)]
        if len(parts) > 1 and len(texts) < len(parts):
            raise ValueError(f"{source}: several prompt columns can be joined only if all hold text")
        prompt = from_transcript("\n\n".join(texts)) if len(texts) == len(parts) else parts[0]
        if isinstance(prompt, list):
            if prompt[-1]["role"] == "assistant" and not says_something(prompt[-1:]):
                prompt = prompt[:-1]  # the cue for the answer
            return prompt if any(text_of(message).strip() for message in prompt) else ""
        # An instruction is said to the model; it is not a text to continue.
        is_request = "instruction" in map(columns.fold, self.names)
        return as_messages(prompt, "user") if prompt and is_request else prompt

    def with_opening(self, source: str, cells: Cells, prompt: Prompt) -> Prompt:
        """With the system prompt and the earlier turns that have columns of their own."""
        opening: list[Message] = []
        messages = as_messages(prompt, "user") if prompt else []
        system = as_part(source, cells.get(self._system)) if self._system else ""
        if system and not (messages and messages[0]["role"] == "system"):
            opening += as_messages(system, "system")
        for turn in as_list(source, cells.get(self._history), "the earlier turns") if self._history else ():
            if isinstance(turn, list) and len(turn) == 2:  # Alpaca's
                turn = [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
            opening += read_messages(source, turn if isinstance(turn, list) else [turn])
        return opening + messages if opening else prompt

    def tools(self, source: str, cells: Cells) -> list[dict[str, Any]]:
        tools = as_list(source, cells.get(self._tools), "the tools") if self._tools else []
        if not all(isinstance(tool, dict) for tool in tools):
            raise ValueError(f"{source}: each tool must be a JSON schema")
        return tools


def after_prompt(prompt: Prompt, answers: list[Answer]) -> tuple[Prompt, list[Answer]]:
    """Many files repeat the prompt in each answer. Of whole conversations, the prompt comes back empty."""
    if not prompt:
        return prompt, [from_transcript(answer) for answer in answers]
    asked = as_messages(prompt, "user")
    chats = [from_transcript(answer) for answer in answers]
    whole = [chat for chat in chats if isinstance(chat, list) and len(chat) > 1]
    if len(whole) == len(chats):
        if all(_same_words(asked[0], chat[0]) for chat in whole):
            return "", chats
        if isinstance(prompt, str) and all(any(_same_words(asked[0], m) for m in c[:-1]) for c in whole):
            return "", chats
        if all(_same_words(asked[-1], chat[0]) for chat in whole):
            return prompt, [chat[1:] for chat in whole]
    return prompt, answers


def _same_words(a: Message, b: Message) -> bool:
    return a["role"] == b["role"] != "assistant" and a["content"].split() == b["content"].split()
