"""What TRL reads of its padded rows, from packed passes in which equal prompts appear once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrl.integrations.trl._memory import keep_activations_if_they_fit, product_dtype
from fastrl.integrations.trl._rollout import lend
from fastrl.integrations.trl._support import native_view, require_same_pass
from fastrl.models.families import describe
from fastrl.models.families.parts import Unsupported
from fastrl.models.hidden import take
from fastrl.models.logprobs import PackedPass
from fastrl.models.packing import pack
from fastrl.types import PackedBatch, Trajectory, Turn

_LOGITS_AT_ONCE = 1 << 24


class Scores:
    """Each result is [rows, width - 1], as from TRL's fused output layer: column i is of token i + 1.

    `scored` marks the tokens that are wanted, and the others get 0. Without a gradient, a pass holds no
    more than `rows_at_once` padded rows would. It raises `Unsupported`, before any work, where TRL's
    own pass would compute something else.
    """

    def __init__(
        self,
        trainer: Any,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        scored: Tensor,
        temperature: float = 1.0,
        with_aux_loss: bool = False,
        rows_at_once: int | None = None,
    ) -> None:
        self._view = view = native_view(trainer, model)
        require_same_pass(model, view, input_ids.shape[1])
        self._with_aux_loss = with_aux_loss
        self._trainer, self._scored, self._temperature = trainer, scored[:, 1:], temperature
        episodes = _as_trajectories(input_ids, attention_mask, scored)
        episodes = [*map(_to_its_end, episodes)] if with_aux_loss else episodes
        if not any(episode.turns for episode in episodes):  # DDP still waits for every weight's gradient
            episodes[0] = Trajectory([0, 0], [Turn(1, 2, None)], [], 0)
        budget = (rows_at_once or len(input_ids)) * input_ids.shape[1]
        self._batches = list(
            pack(episodes, budget, view.device, whole=with_aux_loss or torch.is_grad_enabled())
        )
        if torch.is_grad_enabled():
            keep_activations_if_they_fit(trainer, view, len(self._batches[0].tokens))

    def compute(self, with_entropy: bool) -> "Scores":
        dtype, results, self._hidden = product_dtype(self._trainer, self._view), [], []
        kept = lend(self._trainer, self._view)
        with torch.autocast(self._view.device.type, dtype, enabled=dtype != self._view.dtype):
            for batch in self._batches:
                forward = PackedPass(self._view, batch, recall=kept.recall(batch) if kept else None)
                results.append(forward.logprobs(self._temperature, with_entropy))
                self._hidden.append(forward.hidden.detach())
        self.log_probs, *entropy = (self._in_place(list(parts)) for parts in zip(*results, strict=True))
        self.entropy = entropy[0] if with_entropy else None
        self.aux_loss = None
        if self._with_aux_loss:
            self.aux_loss = _balancing_loss(
                forward.router_logits, batch, self._view.config.num_experts_per_tok
            )
        return self

    @property
    def mean_logits(self) -> Tensor:
        return self._of_logits[0]

    @property
    def is_top1(self) -> Tensor:
        return self._of_logits[1] > 0

    @functools.cached_property
    def log_sum_sq_probs(self) -> Tensor:
        return self._reduce_logits(lambda z, _: [(2 * z.log_softmax(1)).logsumexp(1)])[0]

    @functools.cached_property
    def _of_logits(self) -> list[Tensor]:
        return self._reduce_logits(lambda z, tokens: [z.mean(1), z.argmax(1) == tokens])

    @torch.no_grad()
    def _reduce_logits(self, reduce: Callable[[Tensor, Tensor], list[Tensor]]) -> list[Tensor]:
        """For what DPOTrainer only logs or weights by: the logits of a few tokens at a time."""
        spec, dtype = describe(self._view), product_dtype(self._trainer, self._view)
        weight, step = self._view.lm_head.weight.to(dtype), max(1, _LOGITS_AT_ONCE // spec.vocab)
        results = []
        for batch, hidden in zip(self._batches, self._hidden, strict=True):
            parts = []
            for rows, tokens in zip(hidden.split(step), batch.target_tokens.split(step), strict=True):
                with torch.autocast(weight.device.type, enabled=False):
                    z = (rows.to(dtype) @ weight.T).float().mul_(spec.logit_scale)
                z = z if spec.logit_cap is None else z.div_(spec.logit_cap).tanh_().mul_(spec.logit_cap)
                parts.append(reduce(z.div_(self._temperature), tokens))
            results.append([torch.cat(pieces) for pieces in zip(*parts, strict=True)])
        return [self._in_place(list(parts)) for parts in zip(*results, strict=True)]

    def _in_place(self, parts: list[Tensor]) -> Tensor:
        """From one value for each target of each batch, to TRL's rows and columns."""
        values = torch.cat(parts).float()
        return torch.where(self._scored, take(values, self._targets), 0.0)

    @functools.cached_property
    def _targets(self) -> Tensor:
        """For each scored token, its index among the targets of all batches."""
        scored, first = self._scored, 0
        by_action = torch.zeros(scored.shape[0], scored.shape[1] + 1, dtype=torch.long, device=scored.device)
        for batch in self._batches:
            by_action[batch.members, : batch.layout.shape[1]] = batch.layout.clamp(min=0) + first
            first += len(batch.target_tokens)
        return by_action.gather(1, (scored.cumsum(1) - 1).clamp(min=0))


def _as_trajectories(input_ids: Tensor, attention_mask: Tensor, scored: Tensor) -> list[Trajectory]:
    """One for each row, without its padding. Rows with the same prompt are a group."""
    groups: dict[tuple[int, ...], int] = {}
    trajectories = []
    for row, (start, end), (first, last) in zip(
        input_ids.tolist(), _spans(attention_mask != 0), _spans(scored), strict=True
    ):
        if first < last and not start < first < last <= end:
            raise Unsupported("a completion has no prompt")
        turns = [Turn(first - start, last - start, None)] if first < last else []
        group = groups.setdefault(tuple(row[start:first]), len(groups))
        trajectories.append(Trajectory(row[start:end], turns, [], group))
    return trajectories


def _to_its_end(episode: Trajectory) -> Trajectory:
    """Adds an action that nothing reads, so that the last token too passes through the routers."""
    end = len(episode.token_ids)
    more = replace(
        episode, token_ids=[*episode.token_ids, 0], turns=[*episode.turns, Turn(end, end + 1, None)]
    )
    return more if end else episode


def _balancing_loss(router_logits: list[Tensor], batch: PackedBatch, top_k: int) -> Tensor:
    """transformers' load-balancing loss, in which a shared token counts once for each row that has it."""
    last = batch.layout.gather(1, (batch.layout >= 0).sum(1, keepdim=True) - 1)[:, 0]
    ends, rows = batch.target_rows[last, None], torch.arange(len(batch.tokens), device=last.device)
    weights = ((rows <= ends) & (ends < batch.subtree_end)).sum(0).float()
    if not router_logits:
        return weights.new_zeros(())
    shares, weights = torch.stack(router_logits).float().softmax(2), weights[:, None] / weights.sum()
    chosen = torch.zeros_like(shares).scatter_(2, shares.topk(top_k).indices, 1.0)
    load, probability = ((x * weights).sum(1).mean(0) for x in (chosen, shares))
    return len(load) * (load * probability).sum()


def _spans(mask: Tensor) -> list[list[int]]:
    """Where each row's true entries start and end."""
    start = mask.int().argmax(1, keepdim=True)
    end, columns = start + mask.sum(1, keepdim=True), torch.arange(mask.shape[1], device=mask.device)
    if not torch.equal(mask, (start <= columns) & (columns < end)):
        raise Unsupported("a row has padding between its tokens")
    spans: list[list[int]] = torch.cat([start, end], 1).tolist()
    return spans
