"""Data as a command would give it to a model, for a person to check before any training."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fastrl.chat import ChatFormat
from fastrl.data import columns, demonstrations, dialogue, verdicts
from fastrl.data.examples import Example, Examples
from fastrl.data.inline import Data
from fastrl.data.problems import ProblemSet
from fastrl.data.tokens import PolicyTokens, RewardTokens
from fastrl.models.loading import Tokenizer

_GRADED = ("answer", "final_answer", "ground_truth", "reward_model", "reward_model.ground_truth")
_IMITATED = ("completion", "response", "output", *demonstrations.WHOLE_NAMES)


class Sample(NamedTuple):
    title: str
    ids: list[int]
    targets: frozenset[int] = frozenset()  # the positions that are learnt

    def runs(self, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
        """The text in stretches, each with whether it is learnt."""
        end = written = 0
        for is_target, run in itertools.groupby(range(len(self.ids)), self.targets.__contains__):
            end += len([*run])
            # From the start, since a token that is decoded alone can lose its leading space.
            text = tokenizer.decode(self.ids[:end], clean_up_tokenization_spaces=False)
            yield text[written:], is_target
            written = len(text)


@dataclass
class Preview:
    usable: int  # rows
    columns: dict[str, list[str]]  # those that were read, by their use
    notes: list[str]  # on the rows that are left out or changed
    samples: list[Sample] = field(default_factory=list)  # of the first rows
    lengths: dict[str, list[int]] = field(default_factory=dict)  # in tokens, by what was measured

    def measure(self, what: str, tokens: int) -> None:
        self.lengths.setdefault(what, []).append(tokens)

    def summary(self) -> Iterator[str]:
        used = (f"{use}: {' + '.join(names)}" for use, names in self.columns.items() if names)
        yield f"columns: {'; '.join(used)}"
        for what, counts in self.lengths.items():
            spread = f"{min(counts):,} to {max(counts):,}, median {statistics.median_low(counts):,}"
            yield f"{what}: {spread}, {sum(counts):,} in all"
        yield from self.notes or ["nothing is left out or changed"]


def likely_command(data: Data) -> str:
    """The command that the names of the columns suggest."""
    table = dialogue.open_table(data, [*verdicts.NAMES, *_GRADED, *_IMITATED])
    names = {*map(columns.fold, table.columns)}
    if not names.isdisjoint(map(columns.fold, _GRADED)):
        return "train"
    try:
        verdicts.find_layout(table.name, table.columns, [], None, None)
    except ValueError:
        return "train" if names.isdisjoint(_IMITATED) else "sft"
    return "dpo"


def of_problems(
    read: ProblemSet, chat: ChatFormat, system_prompt: str | None, context: int, show: int
) -> Preview:
    preview = Preview(len(read.problems), read.columns, [])
    if read.cut:
        preview.notes.append(f"{len(read.cut)} changed: the reply is cut from the prompt ({read.cut[0]})")
    for index, problem in enumerate(read.problems):
        try:
            ids = chat.problem_ids(problem.prompt, problem.system or system_prompt, problem.tools)
            if len(ids) >= context:
                raise ValueError(f"the prompt's {len(ids)} tokens leave no room in a context of {context}")
        except ValueError as error:
            raise ValueError(f"{problem.source}: {error}") from None
        preview.measure("tokens in a prompt", len(ids))
        if index < show:
            answer = repr(problem.columns.get("answer"))
            answer = answer if len(answer) < 80 else f"{answer[:30]} ... {answer[-45:]}"  # it is at the end
            title = problem.source + f", answer {answer}" * ("answer" in problem.columns)
            preview.samples.append(Sample(title, ids))
    return preview


def of_policy(tokens: PolicyTokens, show: int) -> Preview:
    preview = _empty(tokens.examples)
    for index, example in enumerate(tokens.examples.kept):
        for title, trajectory in zip(_titles(example), tokens.encode(example), strict=True):
            branches = [(ids, targets) for ids, targets in trajectory.sequences() if targets]
            preview.measure("tokens in a sequence", max(len(ids) for ids, _ in branches))
            preview.measure("tokens that are learnt", len(trajectory.actions))
            for number, (ids, targets) in enumerate(branches if index < show else (), 1):
                part = f", sequence {number} of {len(branches)}" * (len(branches) > 1)
                preview.samples.append(Sample(title + part, ids, frozenset(targets)))
    return preview


def of_reward_model(tokens: RewardTokens, show: int) -> Preview:
    """The one target is the token at which a decoder's score is read."""
    preview = _empty(tokens.examples)
    for index, example in enumerate(tokens.examples.kept):
        for title, ids in zip(_titles(example), tokens.encode(example), strict=True):
            preview.measure("tokens in a sequence", len(ids))
            if index < show:
                preview.samples.append(Sample(title, ids, frozenset([len(ids) - 1])))
    return preview


def _empty(examples: Examples) -> Preview:
    return Preview(len(examples.kept), examples.columns, [*examples.describe()])


def _titles(example: Example) -> list[str]:
    if len(example.answers) == 1:
        return [example.source]
    places = [f"rank {1 + sum(other > score for other in example.scores)}" for score in example.scores]
    return [
        f"{example.source}, {place}" for place in (["chosen", "rejected"] if len(places) == 2 else places)
    ]
