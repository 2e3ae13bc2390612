"""`reward`: a reward model from preferences."""

import contextlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fastrl.envs.data.examples import Example, Examples
from fastrl.envs.data.preferences import read_preferences
from fastrl.models.loading import require_tokenizer
from fastrl.rewards.reward_model import cut_left, scored_ids
from fastrl.train.base_loop import Activity, Assessment
from fastrl.train.offline.classifier import load_classifier, set_padding
from fastrl.train.offline.config import RewardConfig
from fastrl.train.offline.loop import OfflineLoop, Totals, placement, require, run_offline
from fastrl.train.offline.reward_learner import Ranking, RewardLearner
from fastrl.train.offline.tokens import length_limit, sifted
from fastrl.train.updater import Metrics

NEXT = "fastrl train --algorithm ppo --reward model:{model} --model POLICY --data PROMPTS"
CENTRED_ON = 64  # rankings from the training data


def reward(config: RewardConfig, *, resume: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Runs the job and returns its summary."""
    require(config, RewardConfig)
    return run_offline(RewardLoop, NEXT, config, resume, quiet)


class RewardLoop(OfflineLoop):
    learner: RewardLearner

    def __init__(self, config: RewardConfig) -> None:
        device, autocast = placement(config)
        examples = read_preferences(config.data, **config.columns)
        model, tokenizer = load_classifier(config.model, config.seed), require_tokenizer(config.model)
        # The saved tokenizer tells whoever scores with this model how it was trained.
        tokenizer.model_max_length = limit = length_limit(config, model, tokenizer)
        if examples.running_text or not config.chat_template:
            tokenizer.chat_template = None
        last_ids: set[int] = set()

        def contents(example: Example, account: Examples) -> list[list[int]]:
            rows = [scored_ids(tokenizer, example.prompt, answer) for answer in example.answers]
            if max(map(len, rows)) > limit:
                account.note("shortened", example.source)
            last_ids.update(row[-1] for row in rows)
            return [cut_left(row, limit, tokenizer) for row in rows]

        examples = sifted(examples, bool(tokenizer.chat_template), contents)
        set_padding(model, tokenizer, last_ids, config.seed)
        super().__init__(RewardLearner(model.to(device), config, autocast), tokenizer, examples)
        self._offset: tuple[int, Tensor] | None = None  # after which step, and what it was

    def update(self, batch: Sequence[Example]) -> Metrics:
        return self.learner.update(self._rankings(batch))

    def measure(self, batch: Sequence[Example]) -> Totals:
        return self.learner.evaluate(self._rankings(batch)), len(batch)

    def assess(self, activity: Activity) -> Assessment:
        with self._centred():
            return super().assess(activity)

    def save_model(self, folder: Path) -> None:
        with self._centred():
            super().save_model(folder)

    def _centred(self) -> contextlib.AbstractContextManager[None]:
        if not self.steps_done:
            return contextlib.nullcontext()
        if self._offset is None or self._offset[0] != self.steps_done:
            some = random.Random(self.config.seed).sample(self.training, min(CENTRED_ON, len(self.training)))
            self._offset = (self.steps_done, self.learner.offset(self._rankings(some)))
        return self.learner.shifted(self._offset[1])

    def _rankings(self, batch: Sequence[Example]) -> list[Ranking]:
        tokenizer, limit = self.tokenizer, self.tokenizer.model_max_length
        rows = ([scored_ids(tokenizer, example.prompt, a) for a in example.answers] for example in batch)
        return [
            Ranking([cut_left(row, limit, tokenizer) for row in answers], example.pairs())
            for example, answers in zip(batch, rows, strict=True)
        ]
