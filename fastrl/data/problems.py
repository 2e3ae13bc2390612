"""Data as problems, and the split into training and held-out problems."""

import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastrl.data import columns, dialogue, gold
from fastrl.data.cells import is_missing
from fastrl.data.inline import Data
from fastrl.data.messages import check_text, is_chat, read_messages
from fastrl.data.tables import Cells, Table
from fastrl.rewards.answers import as_messages, text_of
from fastrl.rewards.extraction import marked_answer
from fastrl.types import Message, Problem, Prompt

_REPLY_HEADING = re.compile(
    r"^(?:#+ *)?(?:assistant|response|answer|solution):", re.IGNORECASE | re.MULTILINE
)


class ProblemSet(NamedTuple):
    problems: list[Problem]
    columns: dict[str, list[str]]  # those that were read, by their use
    cut: list[str]  # the rows from whose prompt a reply was cut


def read_problems(
    data: Data, *, prompt_column: str | None = None, answer_column: str | None = None
) -> list[Problem]:
    """Read a file, a data set or a list of dicts, one problem a row.

    Columns are found by their usual names unless given. `prompt_column` may list several, separated by
    commas, which are joined by a blank line. `Problem.columns` has every other column, and the answer once
    more as "answer" if the data has answers. Any fault is a ValueError that names the file and the line.
    """
    return read_problem_set(data, prompt_column=prompt_column, answer_column=answer_column).problems


def read_problem_set(
    data: Data, *, prompt_column: str | None = None, answer_column: str | None = None
) -> ProblemSet:
    """The problems of `read_problems`, with an account of how they were read."""
    table = dialogue.open_table(data, [*columns.ANSWER_NAMES, prompt_column])
    named = gold.find_column(table, [], answer_column)
    candidates = [name for name in table.columns if name != named or prompt_column]
    prompt_from = columns.prompt_columns(table.name, candidates, prompt_column)
    others = [column for column in table.columns if column not in prompt_from]
    answer_from = named or gold.find_column(table, others, None)

    chats = dialogue.with_chats_restored(table)  # reward functions still get the cells as they are
    unanswered = [name for name in chats.columns if name != answer_from or name in prompt_from]
    context = dialogue.Context(table.name, unanswered, prompt_column)
    chosen = context.chosen()
    systems = _if_usable(chats, chosen, "system", context.system)
    histories = _if_usable(chats, chosen, "history", context.history)
    tools = _if_usable(chats, chosen, "tools", context.tools)

    given, places = gold.stated_answers(table, answer_from, required=bool(named))
    split = [_prompt(*row, prompt_from, answer) for row, answer in zip(chats.rows, given, strict=True)]
    replies = [reply for _, reply in split]
    if not places:
        given, places = replies, [gold.REPLY]
    answers = gold.checked(table, given, places, required=bool(named))
    chosen["answer"] = places if answers else []

    problems = []
    for index, (source, cells) in enumerate(table.rows):
        prompt = _after(histories[index], split[index][0])
        kept = {name: cells.get(name) for name in others if name != "answer"}
        kept |= {"answer": answers[index]} if answers else {}
        system = "\n\n".join(map(text_of, as_messages(systems[index] or "", "system")))
        problems.append(Problem(prompt, kept, source, system=system or None, tools=tools[index] or ()))
    cut = [(p.source, reply, a) for p, reply, a in zip(problems, replies, given, strict=True) if reply]
    if unclear := [source for source, reply, answer in cut if reply != answer and not _holds(reply, answer)]:
        warnings.warn(
            f"fastrl: {unclear[0]}: the last assistant message is cut from the prompt, though the answer "
            f'is not in it ({len(unclear)} such rows); for the model to continue it, give it "prefix": true',
            stacklevel=2,
        )
    if answers and all(_ends_with_answer(p.prompt, a) for p, a in zip(problems, answers, strict=True)):
        warnings.warn(
            f"fastrl: {table.name}: each prompt ends with a reply that holds the row's answer, and the model "
            "will see that; cut it off, or choose another column with --prompt-column",
            stacklevel=2,
        )
    dialogue.warn_of_unshown(table, chosen)
    return ProblemSet(problems, chosen, [source for source, _, _ in cut])


def hold_out(problems: Sequence[Problem], count: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Split into (train, held_out), both in the given order, with every copy of a prompt on one side.

    `count` distinct prompts are held out, but at most a fifth of them (or one, of fewer than five).
    """
    if count < 0:
        raise ValueError(f"cannot hold out {count} prompts")
    # Ranking by a hash keeps the split the same when the file's rows are reordered.
    ranks = [hashlib.sha256(ascii((seed, identity(p.prompt))).encode()).digest() for p in problems]
    distinct = sorted(set(ranks))
    if len(distinct) < 2:
        raise ValueError(
            f"the data has {len(distinct)} distinct prompt(s); training and evaluation need at least one each"
        )
    held = set(distinct[: min(count, max(1, len(distinct) // 5))])
    train = [problem for problem, rank in zip(problems, ranks, strict=True) if rank not in held]
    held_out = [problem for problem, rank in zip(problems, ranks, strict=True) if rank in held]
    return train, held_out


def identity(prompt: Prompt) -> list[tuple[str, list[str]]]:
    """What makes two prompts one problem: text is a user's message, and spacing does not count."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [(message["role"], str(message.get("content")).split()) for message in messages]


def _if_usable(
    table: Table, chosen: dict[str, list[str]], use: str, read: Callable[[str, Cells], Any]
) -> list[Any]:
    """A column such as `history` may mean something else, and be there for a reward function alone."""
    try:
        return [read(source, cells) for source, cells in table.rows]
    except ValueError as error:
        warnings.warn(
            f"fastrl: the model is not shown the column {chosen.pop(use)[0]!r}: {error}", stacklevel=2
        )
        return [None] * len(table.rows)


def _after(history: list[Message] | None, prompt: Prompt) -> Prompt:
    if not history:
        return prompt
    messages = as_messages(prompt, "user")
    start = messages[0]["role"] == "system"
    return [*messages[:start], *history, *messages[start:]]


def _prompt(source: str, cells: Cells, names: list[str], answer: Any) -> tuple[Prompt, str | None]:
    """What the model is to continue, and the reply that the row has to it, if any."""
    parts = {name: cells[name] for name in names if not is_missing(cells.get(name))}
    if not parts:
        raise ValueError(f"{source}: the prompt is empty (column {', '.join(map(repr, names))})")
    if len(names) == 1:
        cell = parts[names[0]]
        is_wrapped = isinstance(cell, dict) and "messages" in cell
        if is_chat(cell) or is_wrapped or columns.fold(names[0]) in columns.CHAT_NAMES:
            return _without_reply(source, read_messages(source, cell), answer)
    for name, part in parts.items():
        if not isinstance(part, str | int | float) or isinstance(part, bool):
            raise ValueError(f"{source}: the prompt column {name!r} must hold text, not {part!r:.60}")
    text = check_text(source, "the prompt", "\n\n".join(map(str, parts.values())))
    turns = dialogue.from_transcript(text)
    reply = turns[-1]["content"] if isinstance(turns, list) and turns[-1]["role"] == "assistant" else ""
    # A turn without the answer in it was begun for the model, as in "Let us think step by step."
    if reply and (is_missing(answer) or _holds(reply, answer)):
        return text[: text.rfind("\nAssistant:") + len("\nAssistant:")], reply
    return text, None


def _without_reply(source: str, messages: list[Message], answer: Any) -> tuple[list[Message], str | None]:
    """The reply is all that follows the last question, with the tool results that led to it."""
    asked = [i for i, m in enumerate(messages) if m["role"] == "user" and m["content"].strip()]
    start = asked[-1] if asked else 0
    replies = [i for i in range(start, len(messages)) if messages[i]["role"] == "assistant"]
    reply = None
    if (
        replies
        and messages[-1]["role"] != "tool"
        and not (len(replies) == 1 and _is_begun(messages[-1], answer))
    ):
        messages, reply = messages[: replies[0]], messages[replies[-1]]["content"]
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise ValueError(f"{source}: the prompt is empty: no user message has any text")
    return messages, reply


def _is_begun(message: Message, answer: Any) -> bool:
    """Whether a turn is there to be continued: it says so, or it stops mid-way and gives nothing away."""
    text = message["content"].rstrip()
    is_open = text.endswith((":", "<think>")) and not message.get("tool_calls")
    gives_away = is_missing(answer) or _holds(f"{message.get('reasoning_content', '')} {text}", answer)
    return message.get("prefix") is True or (is_open and not gives_away)


def _ends_with_answer(prompt: Prompt, answer: Any) -> bool:
    """Such a text is not cut, since it may be a reply that the model is asked to judge or to summarise."""
    *before, last = _REPLY_HEADING.split(prompt) if isinstance(prompt, str) else [""]
    return bool(before) and _holds(last, answer)


def _holds(reply: str, answer: Any) -> bool:
    """Whether the reply spells out the answer, or one of its alternatives."""
    if isinstance(answer, dict | list):
        return any(_holds(reply, item) for item in (answer.values() if isinstance(answer, dict) else answer))
    final = marked_answer(str(answer)) or str(answer).strip().removesuffix(".0")
    return re.search(rf"(?<!\w){re.escape(final)}(?!\w)", reply, re.IGNORECASE) is not None
