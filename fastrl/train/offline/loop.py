"""Passes over a file's examples: the loop that `sft`, `reward` and `dpo` share."""

import math
import random
import shlex
import time
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastrl.envs.data.examples import Example, Examples
from fastrl.envs.data.problems import hold_out
from fastrl.models.loading import Tokenizer, resolve_device
from fastrl.train.base_loop import Activity, Assessment, BaseLoop
from fastrl.train.job import run_job
from fastrl.train.offline.config import OfflineSettings
from fastrl.train.unused import warn_of_unused
from fastrl.train.updater import Metrics, Updater
from fastrl.types import Problem, Trajectory

Totals = tuple[Mapping[str, float | None], int]  # some means, and over how many


class OfflineLoop(BaseLoop):
    """Examples are tokenised again for each step: a large file's ids would not fit in memory as lists."""

    config: OfflineSettings
    eval_metric: ClassVar[tuple[str, str]] = ("pair_accuracy", "accuracy")  # in the summary; in a result

    def __init__(self, learner: Updater, tokenizer: Tokenizer, examples: Examples) -> None:
        super().__init__(learner, tokenizer)
        self.examples = examples
        self.training, self.held_out = split(examples, self.config)
        self._steps_per_epoch = math.ceil(len(self.training) / self.config.batch_size)
        self._epoch, self._order = -1, list[Example]()

    @abstractmethod
    def update(self, batch: Sequence[Example]) -> Metrics: ...

    @abstractmethod
    def measure(self, batch: Sequence[Example]) -> Totals: ...

    @property
    def steps(self) -> int:
        return self.config.epochs * self._steps_per_epoch if self.config.steps is None else self.config.steps

    def describe(self) -> list[str]:
        config, precision = self.config, "bfloat16" if self.learner.autocast else "float32"
        return [
            f"{config.model} by {config.command} ({self.learner.device}, {precision})",
            f"{config.data}: {len(self.training)} to learn from, and {len(self.held_out)} held out",
            *self.examples.describe(),
        ]

    def sample(self) -> list[Example]:
        epoch, index = divmod(self.steps_done, self._steps_per_epoch)
        if epoch != self._epoch:
            shuffler = random.Random(f"{self.config.seed} {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.training, len(self.training))
        return self._order[index * self.config.batch_size :][: self.config.batch_size]

    def learn(self, samples: list[Example]) -> tuple[Metrics, list[Trajectory]]:
        start = time.perf_counter()
        figures = self.update(samples)
        self.steps_done += 1
        place = {"step": self.steps_done, "epoch": self.steps_done / self._steps_per_epoch}
        return {**place, "reward": None, **figures, "step_seconds": time.perf_counter() - start}, []

    def assess(self, activity: Activity) -> Assessment:
        sums: dict[str, float] = {}
        total = 0
        for first in range(0, len(self.held_out), self.config.batch_size):
            activity("evaluating", first, len(self.held_out))
            means, count = self.measure(self.held_out[first : first + self.config.batch_size])
            sums = {name: sums.get(name, 0.0) + count * (mean or 0.0) for name, mean in means.items()}
            total += count
        return {"result": {name: value / total for name, value in sums.items()}}

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        metric, figure = self.eval_metric
        return {
            "eval_metric": metric if self.held_out else None,
            "eval_before": before["result"].get(figure),
            "eval_after": after["result"].get(figure),
            "data": {"train": len(self.training), "held_out": len(self.held_out), **self.examples.report()},
        }

    def state(self) -> dict[str, Any]:
        checksum = 0
        for example in [*self.training, *self.held_out]:
            checksum = zlib.crc32(ascii(replace(example, source="")).encode(), checksum)
        return {"examples": checksum}

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        if state["examples"] != self.state()["examples"]:  # held-out prompts may have been trained on
            raise ValueError(f"the examples in {self.config.data} have changed since")


def split(examples: Examples, config: OfflineSettings) -> tuple[list[Example], list[Example]]:
    if not examples.kept:
        raise ValueError(f"{config.data} has nothing to learn from: {'; '.join(examples.describe())}")
    if not config.eval_size:
        return examples.kept, []
    problems = [Problem(example.prompt or example.answers[0], {"of": example}) for example in examples.kept]
    try:
        training, held_out = hold_out(problems, config.eval_size, config.seed)
    except ValueError as error:
        faults = "".join(f"; {line}" for line in examples.describe())
        raise ValueError(f"{config.data}: {error}, unless --eval-size is 0{faults}") from None
    return [problem.columns["of"] for problem in training], [problem.columns["of"] for problem in held_out]


def placement(config: OfflineSettings) -> tuple[torch.device, bool]:
    """The device, and whether to compute in bfloat16."""
    device = resolve_device(config.device)
    suits = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return device, config.dtype == "bfloat16" or (config.dtype == "auto" and suits)


def run_offline(
    loop: Callable[[Any], OfflineLoop], next_step: str, config: OfflineSettings, resume: bool, quiet: bool
) -> dict[str, Any]:
    warn_of_unused(config)
    summary = run_job(config, lambda *_: loop(config), resume=resume, quiet=quiet)
    if not quiet:
        print(f"next: {next_step.format(model=shlex.quote(str(Path(summary['out'], 'model'))))}")
    return summary


def require(config: object, kind: type) -> None:
    if not isinstance(config, kind):
        raise TypeError(f"config must be a {kind.__name__}, not {config!r:.80}")
