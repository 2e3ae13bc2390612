"""Losses on pairs of answers, one value for each pair."""

from torch import Tensor
from torch.nn import functional

DIRECT_LOSSES = ("dpo", "ipo", "slic")


def bradley_terry(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`margin`: the chosen answer's score less the other's. `label_smoothing`: how often a label is wrong."""
    right, wrong = functional.logsigmoid(margin), functional.logsigmoid(-margin)
    return -(1 - label_smoothing) * right - label_smoothing * wrong


def direct_loss(
    kind: str, log_ratios: Tensor, lengths: Tensor, beta: float, label_smoothing: float
) -> Tensor:
    """`log_ratios` of policy to reference, summed over `lengths` tokens; both [pairs, (chosen, rejected)]."""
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
    """1 where the chosen answer scores higher, 0 where lower, and a half for a draw."""
    return (margin.sign() + 1) / 2
