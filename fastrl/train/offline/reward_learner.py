"""The Bradley-Terry loss on rankings, with each answer computed once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.algorithms.preference_losses import bradley_terry, wins
from fastrl.models.hidden import packed_hidden, take
from fastrl.models.loading import Model
from fastrl.train.offline.classifier import is_decoder, last_layer, packable
from fastrl.train.offline.config import RewardConfig
from fastrl.train.pairs import pack_whole
from fastrl.train.updater import Metrics, Updater
from fastrl.types import Trajectory, Turn

FIGURES = ("loss", "accuracy", "margin", "score")
RIDGE = 1e-3  # as a share of a hidden state's squared length


class Ranking(NamedTuple):
    rows: list[list[int]]  # the token ids that are scored, for each answer
    pairs: list[tuple[int, int]]  # (better, worse)


class RewardLearner(Updater):
    """Figures are means over the rankings, each of which is the mean over its pairs."""

    config: RewardConfig

    def __init__(self, classifier: Model, config: RewardConfig, autocast: bool = False) -> None:
        super().__init__(classifier, config, autocast)
        self._output = last_layer(classifier)[1]
        head, body = [*self._output.parameters()], self.optimizer.param_groups[0]
        body["params"] = [p for p in body["params"] if all(p is not of_head for of_head in head)]
        self.optimizer.add_param_group({"params": head, "lr": config.head_learning_rate})
        self._decoder = packable(classifier) if is_decoder(classifier) else None

    def update(self, rankings: Sequence[Ranking]) -> Metrics:
        return self.descend(lambda: self.accumulate(rankings))

    @torch.no_grad()
    def evaluate(self, rankings: Sequence[Ranking]) -> Metrics:
        figures = self.accumulate(rankings)
        return {name: figures[name] for name in FIGURES}

    def accumulate(self, rankings: Sequence[Ranking]) -> dict[str, float]:
        """Adds the gradient of the mean loss, unless gradients are off."""
        totals, tokens = torch.zeros(len(FIGURES), dtype=torch.float64), 0
        for part, scores, _, computed in self._passes(rankings):
            by_ranking = scores.cpu().split([len(ranking.rows) for ranking in part])
            figures = torch.stack([*map(self._figures, part, by_ranking)]).sum(0)
            if figures.requires_grad:
                (figures[0] / len(rankings)).backward()
            totals += figures.detach()
            tokens += computed
        means = (totals / len(rankings)).tolist()
        return {**dict(zip(FIGURES, means, strict=True)), "trained_tokens": tokens}

    def _figures(self, ranking: Ranking, scores: Tensor) -> Tensor:
        better, worse = take(scores, torch.tensor(ranking.pairs)).unbind(1)
        loss = bradley_terry(better - worse) + self.config.center_coef * (better + worse).square()
        return torch.stack([loss.mean(), wins(better - worse).mean(), (better - worse).mean(), scores.mean()])

    @torch.no_grad()
    def offset(self, rankings: Sequence[Ranking]) -> Tensor:
        """What to take from the last layer, for these answers' scores to have a mean of 0."""
        _, scores, states, _ = zip(*self._passes(rankings), strict=True)
        mean = torch.cat(scores).mean()
        if self._decoder is None:
            return mean
        # A decoder's head has no bias. In its place: the direction in which all hidden states measure 1.
        hidden = torch.cat(states).cpu().double()
        gram = hidden.T @ hidden
        ridge = RIDGE * gram.trace() / len(hidden) * torch.eye(len(gram))
        direction = torch.linalg.solve(gram + ridge, hidden.sum(0))
        return mean * (direction / (hidden @ direction).mean()).to(mean)

    @contextlib.contextmanager
    def shifted(self, offset: Tensor) -> Iterator[None]:
        """Only for the while, so that saving or evaluating a model does not change how it learns."""
        parameter = self._output.bias if self._decoder is None else self._output.weight
        kept = parameter.detach().clone()
        parameter.data.sub_(offset)
        try:
            yield
        finally:
            parameter.data.copy_(kept)

    def _passes(self, rankings: Sequence[Ranking]) -> Iterator[tuple[Sequence[Ranking], Tensor, Tensor, int]]:
        """Some rankings at a time, with their answers' scores and hidden states, and the tokens computed."""
        if self._decoder is None:
            for ranking in rankings:
                scores = self._encoder_scores(ranking.rows)
                yield [ranking], scores, scores, sum(map(len, ranking.rows))
            return
        # The state that would predict one more token is the one that is scored.
        sets = [
            [Trajectory([*row, 0], [Turn(len(row), len(row) + 1, None)], [0.0], 0) for row in ranking.rows]
            for ranking in rankings
        ]
        for part, batch in pack_whole(self, sets):
            with self._precision():
                hidden = take(packed_hidden(self._decoder, batch), batch.layout[:, 0]).float()
            yield rankings[part], self._output(hidden)[:, 0], hidden, len(batch.tokens)

    def _encoder_scores(self, rows: list[list[int]]) -> Tensor:
        width, pad = max(map(len, rows)), self.model.config.get_text_config().pad_token_id
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self.device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=self.device)
        with self._precision():
            return self.model(input_ids=ids, attention_mask=mask).logits[:, 0].float()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast)
