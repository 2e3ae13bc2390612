"""A data file as answers that were compared."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fastrl.data import dialogue, marks, verdicts
from fastrl.data.examples import Example, Examples
from fastrl.data.inline import Data
from fastrl.rewards.answers import Answer, as_messages
from fastrl.types import Prompt


def read_preferences(
    data: Data,
    *,
    prompt_column: str | None = None,
    chosen_column: str | None = None,
    rejected_column: str | None = None,
) -> Examples:
    """Pairs, rankings, or a judge's labels. Any fault is a ValueError that names the file."""
    table = dialogue.open_table(data, [*verdicts.NAMES, prompt_column, chosen_column, rejected_column])
    if not verdicts.holds_labels(table.columns):
        table = dialogue.with_chats_restored(table)
    others = [name for name in table.columns if name not in (chosen_column, rejected_column)]
    context = dialogue.Context(table.name, others, prompt_column)
    layout, chosen = verdicts.find_layout(
        table.name, table.columns, context.names, chosen_column, rejected_column
    )
    is_labels = layout is verdicts.label
    examples = Examples(compared=True, trimmed=bool(table.delimiter and context.names))
    examples.columns = context.chosen() | chosen
    for name in chosen.get("score", []):
        table = verdicts.with_plain_scores(table, name)
    unwanted = marks.unwanted_rows(table, examples.columns)
    dialogue.warn_of_unshown(table, examples.columns)

    def rows() -> Iterator[Example]:
        for (source, cells), is_unwanted in zip(table.rows, unwanted, strict=True):
            if is_unwanted:
                examples.note("marked", source)
                continue
            answers, scores = layout(source, cells)
            if is_labels:
                examples.judges[str(cells.get("source"))] += 1
            as_asked = is_labels and isinstance(cells.get("prompt"), str)
            prompt = cells["prompt"] if as_asked else context.prompt(source, cells)
            if scores is None:
                examples.note("skipped", source)
                continue
            # Whole conversations need no prompt, but where other rows have one, a lone reply does.
            is_whole = all(_opens_chat(dialogue.from_transcript(answer)) for answer in answers)
            if not answers or (context.names and not prompt and not is_whole and not is_labels):
                examples.note("empty", source)
                continue
            if not is_labels:
                prompt, answers = dialogue.after_prompt(prompt, answers)
            prompt, answers = _with_shared_turns(prompt, answers)
            prompt = context.with_opening(source, cells, prompt)
            yield Example(source, prompt, answers, scores, context.tools(source, cells))

    found = list(_joined(rows()) if layout is verdicts.scored_answer else rows())
    examples.running_text = all(map(_is_running_text, found))
    for example in found:
        if len(example.answers) > verdicts.MAX_ANSWERS:
            raise ValueError(f"{example.source}: more than {verdicts.MAX_ANSWERS} answers to one prompt")
        example = _best_first(example)
        if any(dialogue.says_something(a) and not dialogue.teaches_something(a) for a in example.answers):
            examples.note("marked", example.source)
            continue
        said = [as_messages(a, "assistant") if dialogue.says_something(a) else None for a in example.answers]
        if examples.add(example, said, "empty") and _is_running_text(example):
            examples.kept[-1] = _with_shared_words(examples.kept[-1])
    return examples


def _opens_chat(answer: Answer) -> bool:
    return isinstance(answer, list) and bool(answer) and answer[0]["role"] != "assistant"


def _is_running_text(example: Example) -> bool:
    return not example.prompt and all(isinstance(answer, str) for answer in example.answers)


def _joined(rows: Iterable[Example]) -> Iterator[Example]:
    """Rows of one answer each, gathered by prompt under the first one's source."""
    groups: dict[str, list[Example]] = {}
    for row in rows:
        groups.setdefault(ascii(row.prompt), []).append(row)
    for group in groups.values():
        answers, scores = [row.answers[0] for row in group], [row.scores[0] for row in group]
        yield replace(group[0], answers=answers, scores=scores)


def _best_first(example: Example) -> Example:
    order = sorted(range(len(example.scores)), key=lambda index: -example.scores[index])
    answers, scores = [example.answers[i] for i in order], [float(example.scores[i]) for i in order]
    return replace(example, answers=answers, scores=scores)


def _with_shared_turns(prompt: Prompt, answers: list[Answer]) -> tuple[Prompt, list[Answer]]:
    """The messages with which all answers begin are the prompt, short of each one's last."""
    chats = [answer for answer in answers if isinstance(answer, list)]
    if len(chats) < len(answers):
        return prompt, answers
    shared = 0
    while all(shared < len(chat) - 1 and chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    if not shared:
        return prompt, answers
    opening = as_messages(prompt, "user") if prompt else []
    return opening + chats[0][:shared], [chat[shared:] for chat in chats]


def _with_shared_words(example: Example) -> Example:
    """Up to a word's end, so that the two parts have the tokens of the whole."""
    texts = [str(answer) for answer in example.answers]
    end = len(os.path.commonprefix(texts))  # noqa: RUF071
    while end and not all(text[end : end + 1].isspace() and not text[end - 1].isspace() for text in texts):
        end -= 1
    return replace(example, prompt=texts[0][:end], answers=[text[end:] for text in texts])
