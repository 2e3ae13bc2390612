"""The source and the evaluator of `sft`, `reward` and `dpo`: passes over the examples in a file."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastrl.config.offline import OfflineSettings
from fastrl.data.examples import Example, Examples
from fastrl.data.problems import hold_out
from fastrl.run.inputs import checksum
from fastrl.train.parts import Activity, Batch, Evaluation, Evaluator, Metrics, Source, State, outcome
from fastrl.types import Problem


class Epochs(Source):
    """Examples are tokenised again for each step: a large file's ids would not fit in memory as lists."""

    def __init__(
        self,
        config: OfflineSettings,
        examples: Examples,
        encode: Callable[[Sequence[Example]], Batch],
        held_out: Examples | None = None,
    ) -> None:
        self.config, self.examples, self.encode, self._given = config, examples, encode, held_out
        self.training, self.held_out = split(examples, config)
        if held_out is not None:
            self.held_out = _kept(held_out, config.eval_data)
        self._steps_per_epoch = math.ceil(len(self.training) / config.batch_size)
        self.steps = config.epochs * self._steps_per_epoch if config.steps is None else config.steps
        self._epoch, self._order = -1, list[Example]()

    def describe(self) -> list[str]:
        sizes = f"{len(self.training)} to learn from, and {len(self.held_out)} held out"
        of_held_out = [] if self._given is None else self._given.describe()
        return [f"{self.config.data}: {sizes}", *self.examples.describe(), *of_held_out]

    def sample(self, step: int) -> Batch:
        epoch, index = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch:
            shuffler = random.Random(f"{self.config.seed} {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.training, len(self.training))
        size = self.config.batch_size
        batch = self.encode(self._order[index * size : (index + 1) * size])
        return replace(batch, metrics={"epoch": (step + 1) / self._steps_per_epoch})

    def state(self) -> State:
        return {"examples": checksum(replace(e, source="") for e in [*self.training, *self.held_out])}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["examples"] != self.state()["examples"]:  # held-out prompts may have been trained on
            names = " or ".join(filter(None, [self.config.data, self.config.eval_data]))
            raise ValueError(f"the examples in {names} have changed since")


@dataclass
class HeldOutLoss(Evaluator):
    """Its figures are means over the sets that the loss compares, or else over the tokens."""

    source: Epochs
    measure: Callable[[Batch], Metrics]

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        examples, size = self.source.held_out, self.source.config.batch_size
        sums: dict[str, float] = {}
        total = 0
        for first in range(0, len(examples), size):
            activity("evaluating", first, len(examples))
            batch = self.source.encode(examples[first : first + size])
            count = len(batch.together) if batch.together else sum(len(t.actions) for t in batch.episodes)
            sums = {name: sums.get(name, 0.0) + count * x for name, x in self.measure(batch).items()}
            total += count
        result = {name: value / total for name, value in sums.items()}
        if result and "accuracy" not in result:
            result["token_probability"] = math.exp(-result["loss"])
        return {"result": result}

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        old, new, source = before["result"], after["result"], self.source
        metric, figure = ("pair_accuracy", "accuracy") if "accuracy" in new else ("token_probability",) * 2
        data = {"train": len(source.training), "held_out": len(source.held_out), **source.examples.report()}
        return outcome(metric, old.get(figure), new.get(figure)) | {"data": data}


def split(examples: Examples, config: OfflineSettings) -> tuple[list[Example], list[Example]]:
    """Returns the examples to learn from, and those that are held out."""
    kept = _kept(examples, config.data)
    if config.eval_data or not config.eval_size:
        return kept, []
    problems = [Problem(example.prompt or example.answers[0], {"of": example}) for example in kept]
    try:
        training, held_out = hold_out(problems, config.eval_size, config.seed)
    except ValueError as error:
        faults = "".join(f"; {line}" for line in examples.describe())
        raise ValueError(f"{config.data}: {error}, unless --eval-size is 0{faults}") from None
    return [problem.columns["of"] for problem in training], [problem.columns["of"] for problem in held_out]


def _kept(examples: Examples, name: str | None) -> list[Example]:
    if not examples.kept:
        raise ValueError(f"{name} has nothing to learn from: {'; '.join(examples.describe())}")
    return examples.kept
