"""A data file as examples to imitate."""

from fastrl.data import columns, dialogue, marks, verdicts
from fastrl.data.examples import Example, Examples
from fastrl.data.inline import Data
from fastrl.data.tables import Table
from fastrl.rewards.answers import Answer
from fastrl.types import Prompt

COMPLETION_NAMES = (
    "completion",
    "response",
    "output",
    "solution",
    "answer",
    "target",
    "chosen",
    "preferred_output",
)
WHOLE_NAMES = (*columns.CHAT_NAMES, "text")


def read_demonstrations(
    data: Data, *, prompt_column: str | None = None, answer_column: str | None = None
) -> Examples:
    """Whole conversations, or prompts with completions. Any fault is a ValueError that names the file."""
    table = dialogue.open_table(
        data, [*COMPLETION_NAMES, *WHOLE_NAMES, *marks.NAMES, prompt_column, answer_column]
    )
    if not verdicts.holds_labels(table.columns):
        table = dialogue.with_chats_restored(table)
    others = [name for name in table.columns if name != answer_column]
    context = dialogue.Context(table.name, others, prompt_column)
    others = [name for name in table.columns if name not in context.names]
    completion = columns.first_of(table.name, others, COMPLETION_NAMES, "--answer-column", answer_column)
    whole = columns.first_of(table.name, table.columns, WHOLE_NAMES) if prompt_column is None else None
    if not (completion or whole or context.names):
        raise ValueError(_no_answers(table.name, table.columns))

    examples = Examples(compared=False, trimmed=table.delimiter is not None)
    examples.columns = context.chosen()
    if whole in context.names or (whole and not (completion and context.names)):
        examples.columns["conversation"] = [whole]
        examples.columns["prompt"] = [name for name in context.names if name != whole]
    examples.columns["completion"] = [completion] if completion else []
    if answer_column in (None, "chosen") and verdicts.holds_labels(table.columns):
        return _winners(table, context, examples)
    unwanted = marks.unwanted_rows(table, examples.columns)
    dialogue.warn_of_unshown(table, examples.columns, dialogue.UNLEARNT)
    for (source, cells), is_unwanted in zip(table.rows, unwanted, strict=True):
        prompt = context.prompt(source, cells)
        chat = dialogue.from_transcript(dialogue.as_part(source, cells.get(whole))) if whole else ""
        answer = dialogue.as_part(source, cells.get(completion)) if completion else ""
        # Beside a chat that has its replies, a column such as "answer" is for a reward function.
        if answer_column is None and isinstance(chat, list) and chat and chat[-1]["role"] == "assistant":
            prompt, answer = "", chat
        elif completion and (answer or context.names):
            prompt, (answer,) = dialogue.after_prompt(prompt, [answer])
        else:
            prompt, answer = "", chat if isinstance(chat, list) else prompt or chat
        if not prompt and answer:
            if isinstance(answer, str) and not (completion and context.names):
                if whole and columns.fold(whole) in columns.CHAT_NAMES:
                    raise ValueError(f"{source}: the column {whole!r} must hold messages, not {answer!r:.60}")
                raise ValueError(_no_answers(source, table.columns))
            prompt, answer = _at_first_reply(answer)
        usable = prompt and dialogue.says_something(answer)
        if is_unwanted or (usable and not dialogue.teaches_something(answer)):
            examples.note("marked", source)
            continue
        prompt = context.with_opening(source, cells, prompt)
        example = Example(source, prompt, [answer], [0.0], context.tools(source, cells))
        examples.add(example, [answer if usable else None], "empty")
    return examples


def _winners(table: Table, context: dialogue.Context, examples: Examples) -> Examples:
    """Of a judge's labels. After a tie or a skip, `chosen` is only the answer that came first."""
    for source, cells in table.rows:
        answers, scores = verdicts.label(source, cells)
        examples.judges[str(cells.get("source"))] += 1
        if scores is None or scores[0] == scores[1]:
            examples.note("tie" if scores else "skipped", source)
            continue
        prompt = cells["prompt"] if isinstance(cells.get("prompt"), str) else context.prompt(source, cells)
        answer = answers[scores[1] > scores[0]]
        usable = prompt and dialogue.says_something(answer)
        examples.add(Example(source, prompt, [answer], [0.0]), [answer if usable else None], "empty")
    return examples


def _at_first_reply(chat: Answer) -> tuple[Prompt, Answer]:
    """A greeting that nothing comes before belongs to the prompt."""
    if isinstance(chat, str):
        return "", chat
    asked = False
    for index, message in enumerate(chat):
        if message["role"] == "assistant" and asked:
            return chat[:index], chat[index:]
        asked = asked or (message["role"] != "assistant" and bool(message["content"].strip()))
    return "", chat


def _no_answers(where: str, names: list[str]) -> str:
    return (
        f"{where}: there is neither a conversation nor a prompt with a completion among "
        f"{columns.listed(names)}; name the columns with --prompt-column and --answer-column"
    )
