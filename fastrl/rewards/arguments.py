"""The keyword arguments that TRL gives a reward function."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastrl.types import Problem, Prompt


@dataclass(frozen=True)
class TrainerState:
    global_step: int
    max_steps: int


@dataclass
class Log:
    """What functions report through `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def extra(self, column: str, values: Iterable[Any]) -> None:
        # Replaced, not extended: two functions that log one column must leave one value a completion.
        self.extras[column] = list(values)


@dataclass(frozen=True)
class Batch:
    problems: Sequence[Problem]
    texts: Sequence[Prompt]  # or, for an episode of several turns, the messages after its prompt
    token_ids: Sequence[list[int]]
    state: TrainerState
    groups: Sequence[int] = ()
    log: Log = field(default_factory=Log)

    def only(self, *indices: int) -> "Batch":
        def some(column: Sequence[Any]) -> list[Any]:
            return [column[index] for index in indices]

        return Batch(
            some(self.problems), some(self.texts), some(self.token_ids), self.state, some(self.groups)
        )

    def describe(self, index: int) -> str:
        text, source = str(self.texts[index]), self.problems[index].source
        shown = text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}"
        return f"completion {index}{f' ({source})' if source else ''}: {shown!r}"

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for problem in self.problems for name in problem.columns))

    def arguments(self) -> dict[str, Any]:
        """Fresh lists on each call, so that a function which edits them cannot touch the training data."""
        prompts = [problem.prompt for problem in self.problems]
        completions = [
            [{"role": "assistant", "content": text}]
            if isinstance(text, str) and isinstance(p, list)
            else text
            for p, text in zip(prompts, self.texts, strict=True)
        ]
        columns = {name: [problem.columns.get(name) for problem in self.problems] for name in self.columns()}
        return (
            {"groups": list(self.groups)}
            | columns
            | {
                "prompts": [_copy(prompt) for prompt in prompts],
                "completions": [_copy(completion) for completion in completions],
                "completion_ids": [list(ids) for ids in self.token_ids],
                "trainer_state": self.state,
                "log_extra": self.log.extra,
                "log_metric": self.log.metric,
            }
        )


def _copy(text: Prompt) -> Prompt:
    return text if isinstance(text, str) else [dict(message) for message in text]


def select(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that `function` takes, and the names that it requires in vain."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some native functions have no signature
        return arguments, []
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    lacking = [name for name, p in named.items() if p.default is p.empty and name not in arguments]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return arguments, lacking
    return {name: value for name, value in arguments.items() if name in named}, lacking
