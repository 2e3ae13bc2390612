"""What a reward model needs besides a loss: episodes to score, and scores that are centred on 0."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastrl.learner.batch import Together
from fastrl.learner.learner import Learner
from fastrl.models.classifier import is_decoder, last_layer
from fastrl.types import Trajectory, Turn

RIDGE = 1e-3  # as a share of a hidden state's squared length


def to_score(token_ids: Sequence[int]) -> Trajectory:
    """Returns an episode whose `out.scores` is the score of these tokens."""
    # The state that would predict one more token is the one that is scored.
    return Trajectory([*token_ids, 0], [Turn(len(token_ids), len(token_ids) + 1, None)], [0.0], 0)


def mean_offset(learner: Learner, episodes: Sequence[Trajectory], together: Together = None) -> Tensor:
    """Returns what to take from the last layer, for the scores of these episodes to have a mean of 0."""
    if not is_decoder(learner.model):
        return learner.forward(episodes, lambda out: [out.scores], together=together)[0].mean()
    scores, states = learner.forward(episodes, lambda out: [out.scores, out.hidden[:, 0]], together=together)
    # A decoder's head has no bias. In its place is the direction in which all hidden states measure 1.
    hidden = states.double()
    gram = hidden.T @ hidden
    ridge = RIDGE * gram.trace() / len(hidden) * torch.eye(len(gram))
    direction = torch.linalg.solve(gram + ridge, hidden.sum(0))
    return scores.mean() * (direction / (hidden @ direction).mean()).float()


@contextlib.contextmanager
def shifted(learner: Learner, offset: Tensor) -> Iterator[None]:
    """Subtracts `offset` inside the block only, so that saving or evaluating does not change the learning."""
    layer = last_layer(learner.model)[1]
    parameter = layer.weight if is_decoder(learner.model) else layer.bias
    kept = parameter.detach().clone()
    parameter.data.sub_(offset.to(kept))
    try:
        yield
    finally:
        parameter.data.copy_(kept)
