"""SEA: online DPO as a duelling bandit, which picks the pairs that are worth a query. And its baselines."""

import contextlib
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.algorithms.preference_losses import wins
from fastrl.engine import SamplingParams
from fastrl.models import lora
from fastrl.rollout.collector import Collector
from fastrl.train.base_loop import Activity
from fastrl.train.judged import duels
from fastrl.train.judged.collectors import FirstReplies, converted, with_preference
from fastrl.train.judged.ensemble import BATCH, Ensemble, features
from fastrl.train.judged.history import Duel, History
from fastrl.train.judged.loop import JudgedLoop
from fastrl.train.judged.queries import Oracle, pair_of
from fastrl.train.loop import Samples, groups_of, rollout_metrics
from fastrl.train.memory import return_freed_memory
from fastrl.train.pairs import PairLearner
from fastrl.train.tasks import Task
from fastrl.train.updater import Metrics, Spare
from fastrl.types import Trajectory


class Round(NamedTuple):
    duels: list[Duel]  # those with a winner
    met: list[Trajectory]  # both sides of every duel, with their shares of it as rewards
    candidates: list[Trajectory]
    features: Tensor  # of the different ones
    seconds: float


class SeaLearner(PairLearner):
    kl_coef = 0.0  # which the RL loop stores


class SeaLoop(JudgedLoop):
    learner: SeaLearner  # type: ignore[assignment]

    def __init__(
        self, collector: Collector, learner: SeaLearner, task: Task, sampling: SamplingParams, oracle: Oracle
    ) -> None:
        super().__init__(converted(collector, FirstReplies), learner, task, sampling, oracle)
        config, self.collector = self.config, converted(collector, FirstReplies, scorer=None)
        self.history, self.ensemble = History(), None
        if config.sea_mode in duels.THOMPSON:
            inputs = 2 * learner.model.get_output_embeddings().weight.shape[1]
            self.ensemble = Ensemble(inputs, config.ensemble_size, config.ensemble_learning_rate, config.seed)
        else:
            self.sampling = replace(sampling, n=2)

    def most_queries(self) -> int:
        return self.config.prompts_per_step

    def sample(self) -> Round:  # type: ignore[override]
        start = time.perf_counter()
        problems, params = self.batch_from(self.problems_used)
        candidates = self.collector.collect(problems, params).trajectories
        groups = [list({str(t.info["completion"]): t for t in g}.values()) for g in groups_of(candidates)]
        answers = [answer for group in groups for answer in group]
        x = features(self.learner, answers) if self.ensemble else torch.zeros(len(answers), 0)
        picks = self._pick(x, [len(group) for group in groups])

        asked = [(answers[a], answers[b]) for a, b, by_judge in picks if by_judge]
        pairs = [pair_of(problems[a.group], a, b.info["completion"]) for a, b in asked]
        labels, decided, met = iter(self.oracle.training.compare(pairs)), [], []
        for a, b, by_judge in picks:
            p = next(labels) if by_judge else 1.0
            for index, share in ((a, p), (b, None if p is None else 1 - p)):
                info = {**answers[index].info, "model_labelled": not by_judge}
                met.append(with_preference(replace(answers[index], info=info), share))
            if p is not None and p != 0.5:
                order = [a, b] if p > 0.5 else [b, a]
                decided.append(Duel(answers[order[0]], answers[order[1]], x[order], by_judge))
        return Round(decided, met, candidates, x, time.perf_counter() - start)

    @torch.no_grad()
    def _pick(self, x: Tensor, sizes: Sequence[int]) -> list[tuple[int, int, bool]]:
        """For each prompt two rows of `x`, and whether the judge decides. If not, the first wins."""
        config, draws = self.config, self._draws("duels")
        rewards = self.ensemble(x) if self.ensemble else None
        # Heads that have seen no label know nothing, however long the burn-in was.
        mixing = self.steps_done >= config.burn_in and bool(self.history.duels)
        picks, first = [], 0
        for size in sizes:
            a, b, by_judge = 0, size - 1, True  # an only answer ties with itself, at no cost
            if rewards is not None and size > 1:
                by_judge = not mixing or draws.random() < config.judge_share
                choose = duels.THOMPSON[config.sea_mode] if by_judge else duels.imagined
                a, b = choose(rewards[:, first : first + size], draws)
            picks.append((first + a, first + b, by_judge))
            first += size
        return picks

    def learn(self, samples: Round) -> tuple[Metrics, list[Trajectory]]:  # type: ignore[override]
        start, history = time.perf_counter(), self.history.extended(samples.duels)
        if self.config.sea_mode == "offline":  # the engine keeps the starting weights
            updates = self._update_policy(samples.duels, history, list)
        else:
            with self.collector.engine._training(self.learner.model) as spare:
                updates = self._update_policy(samples.duels, history, spare)
        if self.ensemble and history.duels:
            updates |= self._update_ensemble(self.ensemble, samples, history)
        return_freed_memory()
        self.history = history
        self.steps_done += 1
        self.problems_used += self.config.prompts_per_step

        metrics: Metrics = {"step": self.steps_done}
        metrics |= rollout_metrics(Samples([], samples.candidates, {}, samples.seconds))
        of_duels = rollout_metrics(Samples([], samples.met, {}, samples.seconds))
        metrics |= {name: of_duels[name] for name in ("reward", "reward_std", "flat_groups")} | updates
        metrics |= {"pairs": len(samples.duels), "model_labelled": sum(not d.by_judge for d in samples.duels)}
        metrics["queries"] = self.oracle.training.queries
        return metrics | {"step_seconds": samples.seconds + time.perf_counter() - start}, samples.met

    def _update_policy(self, new: list[Duel], history: History, spare: Spare) -> Metrics:
        """The figures of the first update, which is on pairs that the policy has not seen."""
        config, draws = self.config, self._draws("replay")
        replayed = [history.sample(config.prompts_per_step, draws) for _ in range(config.replay_updates)]
        batches = filter(None, [new] * config.epochs + replayed)
        results = [self.learner.update([(d.chosen, d.rejected) for d in batch], spare) for batch in batches]
        return results[0] if results else {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0}

    def _update_ensemble(self, ensemble: Ensemble, samples: Round, history: History) -> Metrics:
        if not self.history.duels:
            ensemble.whiten(samples.features)
        metrics: Metrics = {"ensemble_accuracy": None}
        if unseen := [duel.features for duel in samples.duels if duel.by_judge]:
            with torch.no_grad():
                metrics["ensemble_accuracy"] = (
                    wins(ensemble.margins(torch.stack(unseen)).mean(0)).mean().item()
                )
        draws = self._draws("ensemble")
        for _ in range(self.config.ensemble_updates):
            pairs = torch.stack([duel.features for duel in history.sample(BATCH, draws)])
            metrics["ensemble_loss"] = ensemble.update(pairs, len(history.duels))
        return metrics

    def _draws(self, purpose: str) -> random.Random:
        return random.Random(f"{self.config.seed} {purpose} {self.steps_done}")

    def held_out_episodes(self, activity: Activity) -> list[Trajectory]:
        if self.config.sea_mode != "offline":
            return super().held_out_episodes(activity)
        try:
            self._sample_from(start=False)
            return super().held_out_episodes(activity)
        finally:
            self._sample_from(start=True)

    def _sample_from(self, start: bool) -> None:
        model: Any = self.learner.reference if start else self.learner.model
        with lora.switched_off(model) if start else contextlib.nullcontext():
            self.collector.engine.update_weights(model.named_parameters())
        self.collector.engine.version = 0

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.history.tensors() | (self.ensemble.tensors() if self.ensemble else {})

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().restore(state, tensors)
        self.history.restore(tensors)
        if self.ensemble:
            self.ensemble.restore(tensors)
        if self.config.sea_mode == "offline":
            self._sample_from(start=True)
