"""Prompts and answers in whichever form a row holds them: text, messages, or a written transcript."""

import contextlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastrl.data import columns
from fastrl.data.cells import is_blank, is_missing
from fastrl.data.inline import Data
from fastrl.data.literals import parse_literal
from fastrl.data.messages import check_text, is_chat, is_learnt, read_messages
from fastrl.data.padding import is_padded, without_nulls
from fastrl.data.tables import Cells, Table, read_table
from fastrl.data.tool_calls import read_tools
from fastrl.rewards.answers import Answer, as_messages, text_of
from fastrl.types import Message, Prompt

SYSTEM_NAMES, TOOL_NAMES = ("system", "system_prompt", "system_message"), ("tools", "functions")
# Columns that other trainers show to the model, and that no layout here reads.
_UNSHOWN = {
    **dict.fromkeys(("choices", "options", "documents"), "write them into the prompt"),
    **dict.fromkeys(("image", "images", "audio"), "only text can be used"),
    "chat_template_kwargs": "--chat-template-kwargs sets them for all rows",
}
UNLEARNT = dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking"), "to learn it, begin the reply with it inside <think>"
)
_SPEAKERS = {"Human": "user", "Assistant": "assistant", "System": "system"}


def open_table(data: Data, names: Sequence[str | None]) -> Table:
    """`names` are the columns that may be there, besides a prompt's."""
    known = {
        columns.fold(part) for name in (*columns.PROMPT_NAMES, *names) if name for part in name.split(",")
    }
    return read_table(data, lambda cell: columns.fold(cell) in known - {""})


def warn_of_unshown(table: Table, chosen: dict[str, list[str]], more: dict[str, str] | None = None) -> None:
    """`more` gives the advice for further columns. One whose text the chosen columns hold is not missed."""
    advice = {columns.fold(name): text for name, text in (_UNSHOWN | (more or {})).items()}
    used = [name for names in chosen.values() for name in names]
    for name in (name for name in table.columns if name not in used and columns.fold(name) in advice):
        source, cells = next((row for row in table.rows if not is_missing(row[1].get(name))), ("", {}))
        if source and not _words([cells[name]]) <= _words([cells.get(other) for other in used]):
            message = f"the model is not shown the column {name!r}: {advice[columns.fold(name)]}"
            warnings.warn(f"fastrl: {source}: {message}", stacklevel=2)


def _words(cells: list[Any]) -> set[str]:
    return {*re.findall(r"\w+", str(cells).replace("\\n", " "))}


def with_chats_restored(table: Table) -> Table:
    """The table with its messages and tools as they were before Arrow or a CSV writer stored them."""
    for name in table.columns:
        is_list = columns.fold(name) in (*TOOL_NAMES, *columns.CHAT_NAMES, "history")
        column = [_parsed(cell) if is_list or is_chat(cell) else cell for cell in table.column(name)]
        if not any(isinstance(cell, list | dict) for cell in column):
            continue
        if table.from_arrow or is_padded(column):  # but nulls inside a text are the author's
            texts = table.column(name) if table.from_arrow else [None] * len(column)
            column = [
                c if isinstance(t, str) else without_nulls(c) for c, t in zip(column, texts, strict=True)
            ]
        # OpenAI's preference files have the tools beside the messages, in one object.
        tools = [
            cell.get("tools") if isinstance(cell, dict) and "messages" in cell else None for cell in column
        ]
        if any(tools) and "tools" not in table.columns:
            table = replace(table.with_column("tools", tools), columns=[*table.columns, "tools"])
        table = table.with_column(name, column)
    return table


def _parsed(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # it is reported with its row, if the column is used
        return parse_literal("", cell, "") if isinstance(cell, str) else cell
    return cell


def as_part(source: str, cell: Any) -> Answer:
    """Text or messages."""
    if isinstance(cell, dict) or is_chat(cell):
        return read_messages(source, cell)
    if is_blank(cell):
        return ""
    if not isinstance(cell, str | int | float):
        raise ValueError(f"{source}: expected text or chat messages, not {cell!r:.60}")
    return check_text(source, "the text", str(cell))


def as_list(source: str, cell: Any, what: str) -> list[Any]:
    if is_blank(cell):
        return []
    items = parse_literal(source, cell, what) if isinstance(cell, str) else cell
    if not isinstance(items, list):
        raise ValueError(f"{source}: {what} must be a list, not {items!r:.60}")
    return items


def says_something(answer: Answer) -> bool:
    return any(m["role"] == "assistant" and text_of(m).strip() for m in as_messages(answer, "assistant"))


def teaches_something(answer: Answer) -> bool:
    """Whether it says something in a turn that is not marked as only context."""
    return says_something([message for message in as_messages(answer, "assistant") if is_learnt(message)])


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
        self._system = columns.first_of(file, others, SYSTEM_NAMES)
        self._history = columns.first_of(file, others, ("history",))
        self._tools = columns.first_of(file, others, TOOL_NAMES)

    def chosen(self) -> dict[str, list[str]]:
        """The columns that were found, by what they are used for."""
        others = {"system": self._system, "history": self._history, "tools": self._tools}
        return {"prompt": self.names} | {use: [name] for use, name in others.items() if name}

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
        messages, opening = as_messages(prompt, "user") if prompt else [], self.history(source, cells)
        if opening and messages and messages[0]["role"] == "system":
            opening, messages = [messages[0], *opening], messages[1:]
        system, first = self.system(source, cells), (opening or messages)[:1]
        if system and not (first and first[0]["role"] == "system"):
            opening = as_messages(system, "system") + opening
        return opening + messages if opening else prompt

    def system(self, source: str, cells: Cells) -> Prompt:
        return as_part(source, cells.get(self._system)) if self._system else ""

    def history(self, source: str, cells: Cells) -> list[Message]:
        turns = []
        for turn in as_list(source, cells.get(self._history), "the earlier turns") if self._history else ():
            if isinstance(turn, list) and len(turn) == 2 and not isinstance(turn[0], dict):  # Alpaca's
                turn = [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
            turns += turn if isinstance(turn, list) else [turn]
        return read_messages(source, turns) if turns else []

    def tools(self, source: str, cells: Cells) -> list[dict[str, Any]]:
        cell = cells.get(self._tools) if self._tools else None
        return [] if is_blank(cell) else read_tools(source, cell)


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
