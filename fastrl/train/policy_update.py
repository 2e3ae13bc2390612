"""The RL update: from a batch of scored trajectories to advantages, and then to steps of a `Learner`."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.algorithms import Algorithm, Estimate, Experience
from fastrl.config.train import TrainConfig
from fastrl.learner import Learner, Outputs
from fastrl.learner.losses import policy_gradient_loss, value_loss
from fastrl.train.parts import Batch, Loss, Metrics, State
from fastrl.types import Trajectory, Turn

Columns = dict[str, Tensor]  # each is [B, L]
TOKEN_MEANS = ("clip_fraction", "sampler_gap", "sampler_kl", "kl", "importance_masked")


def learner_options(config: TrainConfig, algorithm: Algorithm) -> dict[str, Any]:
    """Returns the arguments of `Learner` that `PolicyUpdate` relies on."""
    options = config.model_dump(include={"temperature", "replay_routing"}) | {
        "reference": bool(config.kl_coef)
    }
    critic = {"value_head": True, "head_learning_rate": config.value_learning_rate}
    return options | (critic if algorithm.critic else {})


class PolicyUpdate(Loss):
    """Every rank calls this with the whole batch, so the learner must have `split_batches`."""

    def __init__(
        self, learner: Learner, config: TrainConfig, algorithm: Algorithm, teacher: Learner | None = None
    ) -> None:
        self.learner, self.config, self.algorithm, self.teacher = learner, config, algorithm, teacher
        self.kl_coef = config.kl_coef
        self.advantages = torch.zeros(0, 0)  # of the last batch, for the episode log
        self._old_logprobs = config.old_logprobs or algorithm.old_logprobs

    def update(self, batch: Batch, learning_rate: float) -> Metrics:
        metrics = self(batch.episodes, learning_rate)
        advantages = dict(zip(map(id, batch.episodes), self.advantages.tolist(), strict=True))
        batch.logged = [_with_advantages(t, advantages.get(id(t), [])) for t in batch.logged]
        return metrics

    def state(self) -> State:
        return {"kl_coef": self.kl_coef} | ({"teacher": self.teacher.origin} if self.teacher else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.teacher and state.get("teacher", self.teacher.origin) != self.teacher.origin:
            raise ValueError(f"the teacher's weights in {self.config.teacher} have changed since")
        self.kl_coef = state.get("kl_coef", self.kl_coef)

    def __call__(self, trajectories: Sequence[Trajectory], learning_rate: float | None = None) -> Metrics:
        """Takes `epochs` times `minibatches` steps, and returns the last epoch's metrics."""
        config = self.config
        if not self.algorithm.needs_rewards:
            trajectories = [_scored(trajectory) for trajectory in trajectories]
        batch = Experience.of(
            trajectories, config.max_tokens, config.gamma, config.lam, config.reward_weights
        )
        metrics: Metrics = {"loss": 0.0, "grad_norm": 0.0}
        metrics |= dict.fromkeys(["clip_fraction", "sampler_gap", "sampler_kl", "kl"])  # None until measured
        columns, current = self._estimate(batch, metrics)
        metrics |= self._optimise(batch, columns, current, learning_rate)
        if config.kl_target and (kl := metrics["episode_kl"]) is not None and math.isfinite(kl):
            error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error * min(1.0, int(batch.mask.any(1).sum()) / config.kl_horizon)
        return metrics

    def _estimate(self, batch: Experience, metrics: Metrics) -> tuple[Columns, Tensor | None]:
        """Returns all that is fixed before the first gradient, and the policy's log-probs if it read them."""
        learner, algorithm, mask, episodes = self.learner, self.algorithm, batch.mask, batch.trajectories
        width, columns, current = mask.shape[1], Columns(), None
        sampled = torch.tensor([[*t.logprobs, *[0.0] * (width - len(t.logprobs))] for t in episodes])
        if algorithm.critic:
            read = learner.forward([*map(_looking_ahead, episodes)], lambda out: [out.logp, out.values])
            current, values = _widened(read[0], width), _widened(read[1], width + 1)
            after = values.gather(1, torch.tensor([[len(t.logprobs)] for t in episodes])).flatten()
            columns["old_values"] = values[:, :width] * mask
            batch = replace(batch, values=columns["old_values"], bootstrap=after)
        elif self.config.kl_coef and algorithm.kl_in_reward:
            # Not the sampler's log-probs: whitening would blow their rounding up into a full update.
            current = _widened(learner.logprobs(episodes), width)
        if self.config.kl_coef:
            columns["reference_logp"] = _widened(learner.logprobs(episodes, reference=True), width)
            log_ratio = ((sampled if current is None else current) - columns["reference_logp"]) * mask
            episode_kl = log_ratio.sum().item() / int(mask.any(1).sum()) if mask.any() else None
            metrics |= {"episode_kl": episode_kl, "kl_coef": self.kl_coef}
            if algorithm.kl_in_reward:
                batch = replace(batch, penalties=self.kl_coef * log_ratio)

        advantages = _checked(algorithm.advantages(batch), algorithm, mask)
        if isinstance(advantages, Estimate):
            advantages, columns["returns"], columns["valued"] = advantages
            metrics |= {"value_loss": None, "explained_variance": _explained_variance(columns)}
        self.advantages = torch.where(mask, advantages.detach().float().reshape(len(mask), -1), 0.0)
        columns["advantages"] = self.advantages
        if self.teacher:
            columns["teacher_logp"] = _widened(self.teacher.logprobs(episodes), width)
            taught = self.config.teacher_coef * (columns["teacher_logp"] - sampled) * mask
            self.advantages = self.advantages + taught  # the loss does the same with its own log-probs
            metrics["teacher_kl"] = None
        return columns, current

    def _optimise(
        self, batch: Experience, columns: Columns, current: Tensor | None, learning_rate: float | None
    ) -> Metrics:
        config, learner = self.config, self.learner
        counted = batch.mask.any(1)
        if config.mask_truncated:
            counted = counted & torch.tensor([t.terminated for t in batch.trajectories])
            if batch.mask.any() and not counted.any():
                message = "every episode of a batch was cut off, so mask_truncated left nothing to learn from"
                warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=3)
        # Episodes with no advantage are not computed. They still count, so the gradient stays as it is.
        kl_in_loss = config.kl_coef and not self.algorithm.kl_in_reward
        needs_all = self.algorithm.critic or kl_in_loss or config.entropy_coef or self.teacher
        active = counted if needs_all else counted & columns["advantages"].any(1)
        minibatches = [rows for rows in _split(batch.groups, config.minibatches) if (rows & active).any()]
        if not minibatches:
            return {"trained_tokens": 0}

        # A minibatch's first pass gives its old log-probs, unless the weights will have moved by then.
        old, known = torch.zeros(batch.mask.shape), torch.zeros_like(active)
        if len(minibatches) > 1 and self._old_logprobs == "learner":
            known = active & ~minibatches[0]
            if current is None:
                later = [t for t, wanted in zip(batch.trajectories, known.tolist(), strict=True) if wanted]
                old[known] = _widened(learner.logprobs(later), old.shape[1])
            else:
                old[known] = current[known]

        lengths = batch.mask.sum(1)
        for _ in range(config.epochs):
            steps = []
            for rows in minibatches:
                loss = functools.partial(
                    self._loss,
                    old=old,
                    old_is_known=bool(known[rows].any()),
                    keep_old=config.epochs > 1,
                    episodes=int(lengths[rows].count_nonzero()),
                    actions=int(lengths[rows & counted].sum()),
                    valued_actions=int(columns["valued"][rows & counted].sum()) if "valued" in columns else 0,
                )
                given: dict[str, Any] = columns | {"active": rows & active}
                sums = learner.forward_backward(batch.trajectories, loss, **given)
                # The loss divides by all the tokens that count, and these describe those that were computed.
                scale = float(lengths[rows & counted].sum() / lengths[rows & active].sum())
                sums |= {name: sums[name] * scale for name in TOKEN_MEANS if name in sums}
                steps.append(sums | learner.step(learning_rate))
                known = known | rows
            if learner.skipped_in_a_row >= len(minibatches):  # the next epoch would find the same gradients
                break
        metrics: Metrics = {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}
        if self._old_logprobs == "sampler":  # in later minibatches the gap includes what was learnt
            metrics |= {name: steps[0][name] for name in ("sampler_gap", "sampler_kl")}
        return metrics | {"trained_tokens": int(sum(step["trained_tokens"] for step in steps))}

    def _loss(
        self,
        out: Outputs,
        *,
        old: Tensor,
        old_is_known: bool,
        keep_old: bool,
        episodes: int,
        actions: int,
        valued_actions: int,
        **part: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss of one micro-batch. The counts are those of its whole minibatch."""
        config, algorithm, width = self.config, self.algorithm, out.mask.shape[1]
        if config.entropy_coef:
            _ = out.entropy  # the pass that computes it gives the log-probs too
        old_logp = old[out.rows, :width].to(out.mask.device) if old_is_known else out.logp.detach()
        if keep_old and not old_is_known:
            old[out.rows, :width] = old_logp.cpu()
        advantages, others = part["advantages"], {}
        if self.teacher:
            lead = torch.where(out.mask, part["teacher_logp"] - old_logp, 0.0)
            advantages, others["teacher_kl"] = advantages + config.teacher_coef * lead, -lead.sum() / actions
        loss, means = policy_gradient_loss(
            out,
            advantages,
            old_logp,
            part.get("reference_logp"),
            clip=algorithm.clip if config.clip is None else config.clip,
            clip_high=algorithm.clip_high if config.clip_high is None else config.clip_high,
            ratio=algorithm.ratio,
            surrogate=algorithm.surrogate,
            old_logprobs=self._old_logprobs,
            importance_mode=config.importance_mode,
            importance_floor=config.importance_floor,
            importance_cap=config.importance_cap,
            kl_coef=0.0 if algorithm.kl_in_reward else self.kl_coef,
            entropy_coef=config.entropy_coef,
            reduction=algorithm.reduction,
            max_tokens=config.max_tokens,
            total_actions=actions,
            total_episodes=episodes,
        )
        if algorithm.critic:
            targets = (part["old_values"], part["returns"], part["valued"])
            error = value_loss(out, *targets, clip=config.value_clip, normalizer=valued_actions)
            loss, others["value_loss"] = loss + config.value_coef * error, error.detach()
        return loss, means | others


def _split(groups: Tensor, count: int) -> list[Tensor]:
    """Marks the episodes of each minibatch. Groups stay whole, so that a prompt is still computed once."""
    return [torch.isin(groups, own) for own in groups.unique().tensor_split(count)]


def _widened(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, width - values.shape[1]))


def _checked(result: Any, algorithm: Algorithm, mask: Tensor) -> Tensor | Estimate:
    """Refuses what a user's algorithm returned, if it would otherwise be broadcast into something else."""
    if not isinstance(result, Estimate if algorithm.critic else Tensor):
        wanted = "has a critic, so it must return an Estimate" if algorithm.critic else "must return a tensor"
        raise ValueError(f"the algorithm {wanted}, not {result!r:.80}")
    batch, width = mask.shape
    shapes = [(batch, width)] if algorithm.critic else [(batch,), (batch, 1), (batch, width)]
    tensors: Any = result if algorithm.critic else [result]
    for tensor in tensors:
        if tensor.shape not in shapes:
            raise ValueError(
                f"the algorithm returned a shape of {[*tensor.shape]} for {batch} episodes "
                f"of up to {width} actions"
            )
    return result


def _scored(trajectory: Trajectory) -> Trajectory:
    """Gives a reward of 0 to an episode that has none, unless it was lost to an error."""
    if trajectory.reward is not None or "error" in trajectory.info:
        return trajectory
    return replace(trajectory, turns=[replace(turn, reward=0.0) for turn in trajectory.turns])


def _looking_ahead(trajectory: Trajectory) -> Trajectory:
    """Adds an action to an episode that was cut short after an observation, for the critic to value."""
    end, turns = len(trajectory.token_ids), trajectory.turns
    if trajectory.terminated or not turns or turns[-1].end == end:
        return trajectory
    return replace(
        trajectory,
        token_ids=[*trajectory.token_ids, 0],
        turns=[*turns, Turn(end, end + 1, None)],
        logprobs=[*trajectory.logprobs, 0.0],
    )


def _with_advantages(trajectory: Trajectory, padded: list[float]) -> Trajectory:
    """The log gets one number if all the actions share it, and else one for each."""
    values = [round(value, 4) for value in padded[: len(trajectory.logprobs)]] or [0.0]
    advantages = values[0] if len(set(values)) == 1 else values
    return replace(trajectory, info={**trajectory.info, "advantages": advantages})


def _explained_variance(columns: Columns) -> float | None:
    returns, values = (columns[name][columns["valued"]] for name in ("returns", "old_values"))
    return 1 - ((returns - values).var() / returns.var()).item() if len(returns.unique()) > 1 else None
