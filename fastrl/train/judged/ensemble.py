"""An epistemic reward model: small heads on frozen features, each standing for one draw from a posterior."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastrl.algorithms.preference_losses import bradley_terry
from fastrl.models.hidden import packed_hidden, take
from fastrl.train.updater import Updater
from fastrl.types import Trajectory, Turn

WIDTH = 128
BATCH = 128  # pairs
ANCHOR = 0.5  # the pull of a head towards its first weights, which keeps heads apart where labels are few
WEIGHT_DECAY = 5e-5


@torch.no_grad()
def features(learner: Updater, answers: Sequence[Trajectory]) -> Tensor:
    """[answers, 2 x width]: the starting model's hidden states over each, as their mean and their last."""
    assert learner.reference is not None
    rows = {}
    for batch in learner.pack([_read_to_its_end(answer) for answer in answers]):
        with torch.autocast(learner.device.type, torch.bfloat16, enabled=learner.autocast):
            hidden = packed_hidden(learner.reference, batch)
        mask = batch.layout >= 0
        states, lengths = take(hidden.float(), batch.layout.clamp(min=0)) * mask[..., None], mask.sum(1)
        pooled = torch.cat([states.sum(1) / lengths[:, None], states[range(len(states)), lengths - 1]], 1)
        rows |= dict(zip(batch.members, pooled.cpu(), strict=True))
    return torch.stack([rows[index] for index in range(len(answers))])


def _read_to_its_end(answer: Trajectory) -> Trajectory:
    """A state predicts the next token, so an answer that was cut off needs one more to be seen whole."""
    if answer.terminated:
        return answer
    turn = Turn(answer.turns[0].start, len(answer.token_ids) + 1, None)
    return replace(answer, token_ids=[*answer.token_ids, 0], turns=[turn])


class Ensemble:
    """All heads run as one batched product. It stays on the CPU, where a resumed run repeats it exactly."""

    def __init__(self, inputs: int, heads: int, learning_rate: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.anchors = [
            (2 * torch.rand(heads, rows, outputs, generator=generator) - 1) * fan_in**-0.5
            for fan_in, outputs in itertools.pairwise([inputs, WIDTH, WIDTH, 1])
            for rows in (fan_in, 1)  # a matrix, and a bias
        ]
        self.weights = [anchor.clone().requires_grad_() for anchor in self.anchors]
        self.optimizer = torch.optim.Adam(self.weights, learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
        self.centre, self.spread = torch.zeros(inputs), torch.ones(())

    def standardise(self, sample: Tensor) -> None:
        """Most of a hidden state is the same for every answer, and models differ in its size."""
        self.centre = sample.mean(0)
        self.spread = (sample - self.centre).square().mean().sqrt().clamp(min=1e-6)

    def __call__(self, x: Tensor) -> Tensor:
        """[N, inputs] -> [heads, N]"""
        x = ((x - self.centre) / self.spread).expand(len(self.weights[0]), -1, -1)
        for layer, (matrix, bias) in enumerate(zip(self.weights[::2], self.weights[1::2], strict=True)):
            x = torch.baddbmm(bias, x.relu() if layer else x, matrix)
        return x.squeeze(2)

    def margins(self, pairs: Tensor) -> Tensor:
        """[N, (chosen, rejected), inputs] -> [heads, N]"""
        chosen, rejected = self(pairs.flatten(0, 1)).unflatten(1, (-1, 2)).unbind(2)
        return chosen - rejected

    def update(self, pairs: Tensor, labels: int) -> float:
        """One step on some of the `labels` pairs that there are. Returns the Bradley-Terry loss."""
        loss = bradley_terry(self.margins(pairs)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        # The gradient of ANCHOR * BATCH / labels * mean((weights - anchors)^2), without a graph for it.
        pull = 2 * ANCHOR * BATCH / labels / sum(weight.numel() for weight in self.weights)
        for weight, anchor in zip(self.weights, self.anchors, strict=True):
            assert weight.grad is not None
            weight.grad.add_(weight.detach() - anchor, alpha=pull)
        self.optimizer.step()
        return loss.item()

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"ensemble/centre": self.centre, "ensemble/spread": self.spread}
        for index, weight in enumerate(self.weights):
            parts = {"weight": weight, **self.optimizer.state.get(weight, {})}
            tensors |= {f"ensemble/{index}/{name}": part for name, part in parts.items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.centre, self.spread = tensors["ensemble/centre"], tensors["ensemble/spread"]
        for index, weight in enumerate(self.weights):
            prefix = f"ensemble/{index}/"
            parts = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            weight.copy_(parts.pop("weight"))
            self.optimizer.state[weight] = parts
