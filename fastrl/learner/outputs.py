"""What a loss is given."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fastrl.learner.batch import Batch, MicroBatch
from fastrl.learner.policy import Pass
from fastrl.models.hidden import laid_out, take


class Outputs:
    """The model's outputs for one micro-batch of b episodes, the longest of which has l actions.

    A tensor of [b, l] holds 0 past an episode's last action. Each is computed when it is first read.
    """

    mask: Tensor
    """[b, l]: true where there is an action."""
    rows: Tensor
    """[b], on the CPU: where these episodes stand among those of the call, in rising order."""
    sets: list[int]
    """Which of the sets of `together` these episodes form."""
    set_sizes: list[int]
    """How many episodes each of those sets has."""
    total_sets: int
    """The sets of the whole call, over all micro-batches and ranks."""
    total_actions: int
    """The actions of the whole call, over all micro-batches and ranks."""
    total_episodes: int
    """The episodes of the whole call that have an action, over all micro-batches and ranks."""

    def __init__(
        self, batch: Batch, part: MicroBatch, forward: Pass, reference: Callable[[], Pass], entropy: bool
    ) -> None:
        self.mask, self.rows = part.packed.layout >= 0, torch.tensor(part.packed.members)
        self.sets, self.set_sizes, self.total_sets = [*part.sets], [*part.sets.values()], batch.total_sets
        self.total_actions, self.total_episodes = batch.total_actions, batch.total_episodes
        self._part, self._forward, self._reference = part, forward, reference
        self._expects_entropy, self._records = entropy, torch.is_grad_enabled()

    @cached_property
    def logp(self) -> Tensor:
        """[b, l]: the log-probability of each action, at the learner's temperature."""
        return self._with_entropy[0] if self._expects_entropy else self._logprobs(False)[0]

    @cached_property
    def entropy(self) -> Tensor:
        """[b, l]: the entropy in nats before each action. Read it before `logp`, and one pass gives both."""
        self._expects_entropy = True
        return self._with_entropy[1]

    @cached_property
    def values(self) -> Tensor:
        """[b, l]: the value head's estimate before each action."""
        with self._as_in_the_pass():
            return laid_out(self._forward.values(), self._part.packed)

    @cached_property
    def scores(self) -> Tensor:
        """[b]: a reward model's score for all that comes before each episode's first action."""
        with self._as_in_the_pass():
            return self._forward.scores()

    @cached_property
    def hidden(self) -> Tensor:
        """[b, l, width]: the last hidden state before each action, in float32."""
        with self._as_in_the_pass():
            return (
                take(self._forward.hidden.float(), self._part.packed.layout.clamp(min=0))
                * self.mask[..., None]
            )

    @cached_property
    def sampler_logp(self) -> Tensor:
        """[b, l]: the log-probabilities that the episodes were sampled with."""
        logp = torch.zeros(self.mask.shape)
        for line, row, episode in zip(logp, self._part.packed.members, self._part.episodes, strict=True):
            if (count := len(episode.logprobs)) != (actions := len(episode.actions)):
                raise ValueError(
                    f"episode {row} has {actions} actions, but {count} log-probs from the sampler"
                )
            line[:count] = torch.tensor(episode.logprobs)
        return logp.to(self.mask.device, non_blocking=True)  # or the host would wait for the forward pass

    @cached_property
    def reference_logp(self) -> Tensor:
        """[b, l]: the log-probabilities under the starting weights. They have no gradient."""
        with torch.no_grad():
            return laid_out(self._reference().logprobs(False)[0], self._part.packed)

    @cached_property
    def _with_entropy(self) -> list[Tensor]:
        return self._logprobs(True)

    def _logprobs(self, with_entropy: bool) -> list[Tensor]:
        with self._as_in_the_pass():
            return [laid_out(x, self._part.packed) for x in self._forward.logprobs(with_entropy)]

    def _as_in_the_pass(self) -> torch.set_grad_enabled:
        """A result that is first read under no_grad must still have its gradient when it is read again."""
        return torch.set_grad_enabled(self._records)
