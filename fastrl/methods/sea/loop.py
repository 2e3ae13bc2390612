"""The source and the loss of SEA and its baselines: duels before a judge, and DPO on their outcomes."""

import contextlib
import functools
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastrl.config.train import TrainConfig
from fastrl.learner import Learner, losses
from fastrl.methods.judged import Oracle, Queries, WinRate, pair_of, with_preference
from fastrl.methods.sea import duels
from fastrl.methods.sea.ensemble import BATCH, Ensemble, features
from fastrl.methods.sea.history import Duel, History
from fastrl.methods.sea.replies import first_replies
from fastrl.rollout.evaluation import Collects
from fastrl.train import setup
from fastrl.train.loop import Loop
from fastrl.train.parts import Batch, Loss, Metrics, Minimize, Source, State
from fastrl.train.rollouts import ProblemOrder, groups_of, rollout_metrics
from fastrl.train.tasks import Task


def sea_loop(config: TrainConfig, task: Task, oracle: Oracle) -> Loop:
    learner, collector = setup.load_policy(config, task, reference=True)
    queries, unscored = Queries(oracle), first_replies(replace(collector, scorer=None), learner.ranks)
    source = Duels(config, learner, setup.problem_order(config, task), unscored, queries)
    loss = Minimize(learner, functools.partial(losses.pairwise_loss, kind=config.loss, beta=config.beta))
    held_out = setup.held_out_rewards(config, first_replies(collector, learner.ranks), task.held_out)
    evaluator = WinRate(held_out, oracle, queries, config.prompts_per_step)
    schedule = setup.schedule_of(config, config.steps)
    return Loop(
        learner, source, WithReplay(loss, config.epochs), evaluator, config.steps, schedule, [queries]
    )


@dataclass
class Round(Batch):
    step: int = 0
    duels: list[Duel] = field(default_factory=list)  # those with a winner
    replayed: list[list[Duel]] = field(default_factory=list)  # for each further update
    features: Tensor = field(default_factory=Tensor)  # of the different candidates


@dataclass
class WithReplay(Loss):
    loss: Minimize
    epochs: int

    def update(self, batch: Batch, learning_rate: float) -> Metrics:
        """Returns the figures of the first update, which is on pairs that the policy has not seen."""
        assert isinstance(batch, Round)
        results = [
            self.loss.update(Batch([x for duel in some for x in duel[:2]], [2] * len(some)), learning_rate)
            for some in filter(None, [batch.duels] * self.epochs + batch.replayed)
        ]
        return results[0] if results else {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0}


class Duels(Source):
    def __init__(
        self, config: TrainConfig, learner: Learner, order: ProblemOrder, collector: Collects, judge: Queries
    ) -> None:
        self.config, self.learner, self.order, self.collector = config, learner, order, collector
        self.judge, self.history, self.ensemble, self.version = judge, History(), None, 0
        self.offline = config.sea_mode == "offline"  # it always samples from the starting model
        if config.sea_mode in duels.THOMPSON:
            inputs = 2 * learner.model.get_output_embeddings().weight.shape[1]
            self.ensemble = Ensemble(inputs, config.ensemble_size, config.ensemble_learning_rate, config.seed)
        else:
            order.sampling = replace(order.sampling, n=2)

    def sample(self, step: int) -> Round:
        start, (problems, params) = time.perf_counter(), self.order.batch(self.order.used)
        with self.learner.sampling_from_reference() if self.offline else contextlib.nullcontext():
            self.learner.engine.version = self.version
            candidates = self.collector.collect(problems, params).trajectories
        groups = [list({str(t.info["completion"]): t for t in g}.values()) for g in groups_of(candidates)]
        answers = [answer for group in groups for answer in group]
        x = features(self.learner, answers) if self.ensemble else torch.zeros(len(answers), 0)
        picks = self._pick(x, [len(group) for group in groups], step)

        asked = [(answers[a], answers[b]) for a, b, by_judge in picks if by_judge]
        pairs = [pair_of(problems[a.group], a, b.info["completion"]) for a, b in asked]
        labels, decided, met = iter(self.judge.compare(pairs)), [], []
        for a, b, by_judge in picks:
            p = next(labels) if by_judge else 1.0
            for index, share in ((a, p), (b, None if p is None else 1 - p)):
                info = {**answers[index].info, "model_labelled": not by_judge}
                met.append(with_preference(replace(answers[index], info=info), share))
            if p is not None and p != 0.5:
                order = [a, b] if p > 0.5 else [b, a]
                decided.append(Duel(answers[order[0]], answers[order[1]], x[order], by_judge))

        history, draws = self.history.extended(decided), self._draws("replay", step)
        replayed = [history.sample(len(problems), draws) for _ in range(self.config.replay_updates)]
        metrics, of_duels = (rollout_metrics(some, time.perf_counter() - start) for some in (candidates, met))
        metrics |= {name: of_duels[name] for name in ("reward", "reward_std", "flat_groups")}
        metrics |= {"pairs": len(decided), "model_labelled": sum(not duel.by_judge for duel in decided)}
        return Round([], None, {}, met, metrics, self.order.used + len(problems), step, decided, replayed, x)

    @torch.no_grad()
    def _pick(self, x: Tensor, sizes: Sequence[int], step: int) -> list[tuple[int, int, bool]]:
        """Returns for each prompt two rows of `x`, and whether the judge decides. If not, the first wins."""
        config, draws = self.config, self._draws("duels", step)
        rewards = self.ensemble(x) if self.ensemble else None
        # Heads that have seen no label know nothing, however long the burn-in was.
        mixing = step >= config.burn_in and bool(self.history.duels)
        picks, first = [], 0
        for size in sizes:
            a, b, by_judge = 0, size - 1, True  # an only answer ties with itself, at no cost
            if rewards is not None and size > 1:
                by_judge = not mixing or draws.random() < config.judge_share
                choose = duels.THOMPSON[config.sea_mode] if by_judge else duels.imagined
                a, b = choose(rewards[:, first : first + size], draws)
            picks.append((first + a, first + b, by_judge))
            first += size
        return self.learner.ranks.gather(picks)[0]  # machines may round differently

    def advance(self, batch: Batch) -> None:
        assert isinstance(batch, Round)
        history = self.history.extended(batch.duels)
        if self.ensemble and history.duels:
            batch.metrics |= self._update_ensemble(self.ensemble, batch, history)
        self.history = history
        self.order.advance(batch)
        self.version += bool(batch.metrics["trained_tokens"]) and not self.offline

    def _update_ensemble(self, ensemble: Ensemble, batch: Round, history: History) -> Metrics:
        if not self.history.duels:
            ensemble.whiten(batch.features)
        metrics: Metrics = {"ensemble_accuracy": None}
        if unseen := [duel.features for duel in batch.duels if duel.by_judge]:
            metrics["ensemble_accuracy"] = ensemble.accuracy(torch.stack(unseen))
        draws = self._draws("ensemble", batch.step)
        for _ in range(self.config.ensemble_updates):
            pairs = torch.stack([duel.features for duel in history.sample(BATCH, draws)])
            metrics["ensemble_loss"] = ensemble.update(pairs, len(history.duels))
        return metrics

    def _draws(self, purpose: str, step: int) -> random.Random:
        return random.Random(f"{self.config.seed} {purpose} {step}")

    def state(self) -> State:
        tensors = self.history.tensors() | (self.ensemble.tensors() if self.ensemble else {})
        return self.order.state() | {"policy_version": self.version} | tensors

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)
        self.version = state["policy_version"]
        self.history.restore(state)
        if self.ensemble:
            self.ensemble.restore(state)
