"""Losses that compare the answers to one prompt: DPO, IPO, SLiC, and Bradley-Terry for a reward model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.learner.outputs import Outputs
from fastrl.models.hidden import take

DIRECT_LOSSES = ("dpo", "ipo", "slic")


def pairwise_loss(
    out: Outputs, *, kind: str = "dpo", beta: float = 0.1, label_smoothing: float = 0.0
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compares each chosen answer with the rejected one after it, so call it with `together=2`.

    The loss and the metrics are means over all pairs.
    """
    check_direct_loss(kind, beta, label_smoothing)
    if len(out.mask) != 2 * len(out.sets):
        raise ValueError("pairwise_loss compares pairs of episodes, so it needs together=2")
    log_ratios, lengths = (out.logp - out.reference_logp).sum(1), out.mask.sum(1)
    return over_pairs(log_ratios, lengths, out.total_episodes / 2, kind, beta, label_smoothing)


def over_pairs(
    log_ratios: Tensor, lengths: Tensor, pairs: float, kind: str, beta: float, label_smoothing: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the share of the loss and its metrics that these answers have, of so many `pairs` in all."""
    log_ratios = log_ratios.view(-1, 2)
    losses = direct_loss(kind, log_ratios, lengths.view(-1, 2), beta, label_smoothing)
    chosen, rejected = (beta * log_ratios.detach()).unbind(1)
    margin = chosen - rejected
    metrics = {
        "accuracy": wins(margin),
        "margin": margin,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return losses.sum() / pairs, {name: values.sum() / pairs for name, values in metrics.items()}


def reward_loss(
    out: Outputs, *, pairs: Sequence[Sequence[tuple[int, int]]] | None = None, center_coef: float = 0.0
) -> tuple[Tensor, dict[str, Tensor]]:
    """Fits `out.scores` to rankings, each of which is one set of `together`.

    `pairs[k]` lists the (better, worse) places within set k, and by default every set is (chosen, rejected).
    The loss and the metrics are means over the rankings, each of which is the mean over its pairs.
    """
    if not out.sets or (pairs is None and set(out.set_sizes) != {2}):
        raise ValueError("reward_loss needs together=2, or the sizes of the rankings and their pairs")
    rankings = []
    for index, scores in zip(out.sets, out.scores.cpu().split(out.set_sizes), strict=True):
        better, worse = take(scores, torch.tensor([(0, 1)] if pairs is None else pairs[index])).unbind(1)
        losses = bradley_terry(better - worse) + center_coef * (better + worse).square()
        rankings.append(
            torch.stack([x.mean() for x in (losses, wins(better - worse), better - worse, scores)])
        )
    loss, accuracy, margin, score = torch.stack(rankings).sum(0) / out.total_sets
    return loss, {"accuracy": accuracy, "margin": margin, "score": score}


def bradley_terry(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`margin` is the chosen answer's score less the other's, `label_smoothing` the share of bad labels."""
    right, wrong = functional.logsigmoid(margin), functional.logsigmoid(-margin)
    return -(1 - label_smoothing) * right - label_smoothing * wrong


def direct_loss(
    kind: str, log_ratios: Tensor, lengths: Tensor, beta: float, label_smoothing: float
) -> Tensor:
    """Returns a loss for each pair, from log-ratios to the reference summed over `lengths` tokens."""
    if kind == "ipo":  # by the token, as its authors ran it
        chosen, rejected = (log_ratios / lengths).unbind(1)
        return (chosen - rejected - 1 / (2 * beta)).square()
    margin = beta * (log_ratios[:, 0] - log_ratios[:, 1])
    return (1 - margin).relu() if kind == "slic" else bradley_terry(margin, label_smoothing)


def check_direct_loss(kind: str, beta: float, label_smoothing: float) -> None:
    if kind not in DIRECT_LOSSES:
        raise ValueError(f"loss must be one of {', '.join(DIRECT_LOSSES)}, not {kind!r}")
    if not beta > 0:
        raise ValueError(f"beta must be above 0, not {beta}")
    if label_smoothing and kind != "dpo":
        raise ValueError(f"label_smoothing belongs to the dpo loss, not to {kind}")


def wins(margin: Tensor) -> Tensor:
    """Returns 1 where the chosen answer scores higher, 0 where lower, and a half for a draw."""
    return (margin.sign() + 1) / 2
