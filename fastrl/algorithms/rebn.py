"""REINFORCE with Return Batch Normalisation: the returns of all turns in the batch are standardised."""

from torch import Tensor

from fastrl.algorithms.base import Algorithm, whiten
from fastrl.algorithms.experience import Experience
from fastrl.algorithms.reinforce import turn_returns


def advantages(batch: Experience) -> Tensor:
    return batch.over_tokens(whiten(turn_returns(batch), batch.turns.mask, correction=0))


ALGORITHM = Algorithm(advantages, reduction="constant", needs_groups=False, discounts=True)
