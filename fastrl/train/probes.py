"""The R1-Zero probes: how much the prompt template matters, and whether self-reflection helps."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from fastrl.models.loading import Tokenizer
from fastrl.rollout.collector import Collector
from fastrl.rollout.evaluation import grades
from fastrl.types import Prompt, Trajectory


class Template(NamedTuple):
    jinja: str | None  # None: the model's own
    stop: tuple[str, ...] = ()  # a base model has no token for the end of such a reply


TEMPLATES = {
    "r1": Template(
        "User asks and Assistant replies, reasoning between <think> and </think>, "
        "then giving the result between <answer> and </answer>.\n"
        "{% for m in messages %}"
        "{{ {'system': '', 'assistant': 'Assistant: <think>'}.get(m.role, 'User: ') + m.content }}\n"
        "{% endfor %}Assistant: <think>",
        ("</answer>", "\nUser:"),
    ),
    "qwen_math": Template(
        "<|im_start|>system\nWork through the problem in steps, and write the result inside \\boxed{}."
        "{% for m in messages %}"
        "{{ '\n\n' if loop.first and m.role == 'system' else '<|im_end|>\n<|im_start|>' + m.role + '\n' }}"
        "{{ m.content }}{% endfor %}{{ '<|im_end|>\n<|im_start|>assistant\n' }}",
        ("<|im_end|>",),
    ),
    "chat": Template(None),
    "none": Template("{{ messages | map(attribute='content') | join('\n\n') }}"),
}

REFLECTION_WORDS = (
    *("wait", "hmm", "recheck", "rethink", "reconsider", "reevaluate", "reexamine", "reassess"),
    *("double check", "check again", "think again", "try again", "on second thought", "made a mistake"),
    *("let me check", "let me verify", "let's check", "let's verify"),
)
FIGURES = ("reflection", "accuracy_with", "accuracy_without", "paired_gain")
_REFLECTION = re.compile(rf"\b(?:{'|'.join(REFLECTION_WORDS)})\b")


def templates_for(collector: Collector) -> list[str]:
    has_own = bool(getattr(collector.engine.tokenizer, "chat_template", None))
    return [name for name, template in TEMPLATES.items() if template.jinja or has_own]


@contextlib.contextmanager
def under_template(collector: Collector, name: str) -> Iterator[Collector]:
    """The template stands in for the model's own, so it serves prompts, messages and environments alike."""
    tokenizer: Tokenizer = collector.engine.tokenizer
    own, jinja = tokenizer.chat_template, TEMPLATES[name].jinja
    if jinja:
        starts = tokenizer.encode("?")[0] == tokenizer.bos_token_id  # as it would for any plain text
        tokenizer.chat_template = "{{ bos_token }}" * starts + jinja
    try:
        yield replace(collector, chat=True)
    except ValueError as error:
        raise ValueError(f"with the template {name}: {error}") from error
    finally:
        tokenizer.chat_template = own


def reflects(trajectory: Trajectory) -> bool:
    """A word of the question does not count: a sum about how long to wait is no second thought."""
    said = trajectory.info["completion"]
    said = said if isinstance(said, str) else [m for m in said if m["role"] == "assistant"]
    return bool(_reflection_words(said) - _reflection_words(trajectory.info["prompt"]))


def reflection(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Returns the `FIGURES`, without those that no episode bears on."""
    answers = [(t.group, reflects(t), grade >= 1) for t, grade in grades(trajectories)]
    by_problem: dict[int, tuple[list[bool], list[bool]]] = defaultdict(lambda: ([], []))
    for problem, reflected, right in answers:
        by_problem[problem][reflected].append(right)
    columns: list[Sequence[float]] = [
        [reflected for _, reflected, _ in answers],
        [right for _, reflected, right in answers if reflected],
        [right for _, reflected, right in answers if not reflected],
        # Hard problems may draw both more reflection and more errors, so also compare within each problem.
        [fmean(yes) - fmean(no) for no, yes in by_problem.values() if no and yes],
    ]
    return {name: fmean(values) for name, values in zip(FIGURES, columns, strict=True) if values}


def _reflection_words(text: Prompt) -> set[str]:
    text = text if isinstance(text, str) else "\n".join(str(message.get("content")) for message in text)
    spelt = re.sub(r"\bre-", "re", text.lower()).replace("-", " ").replace("\u2019", "'")
    return set(_REFLECTION.findall(spelt))
