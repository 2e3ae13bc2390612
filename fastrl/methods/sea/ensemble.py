"""An epistemic reward model: small heads on frozen features, each standing for one draw from a posterior."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.learner import Learner, Outputs
from fastrl.learner.losses.preferences import bradley_terry, wins
from fastrl.types import Trajectory, Turn

WIDTH = 128
BATCH = 128  # pairs
ANCHOR = 0.5  # the pull of a head towards its first weights, which keeps heads apart where labels are few
WEIGHT_DECAY = 5e-5
RIDGE = 0.1  # of the mean variance: whitening does not magnify what lies below it


def features(learner: Learner, answers: Sequence[Trajectory]) -> Tensor:
    """Returns [answers, 2 x width]: the mean and the last of the starting model's hidden states over each."""

    def pooled(out: Outputs) -> list[Tensor]:
        states, lengths = out.hidden.float(), out.mask.sum(1)
        return [torch.cat([states.sum(1) / lengths[:, None], states[range(len(states)), lengths - 1]], 1)]

    return learner.forward([_read_to_its_end(answer) for answer in answers], pooled, reference=True)[0]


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
        self.centre, self.axes = torch.zeros(inputs), torch.zeros(1, inputs)

    def whiten(self, sample: Tensor) -> None:
        """Damps the few directions in which hidden states vary most, as they would drown out all others."""
        self.centre = sample.mean(0)
        _, sizes, directions = torch.linalg.svd((sample - self.centre).double(), full_matrices=False)
        floor = (RIDGE * sizes.square().mean()).clamp(min=1e-30)
        removed = 1 - (floor / (sizes.square() + floor)).sqrt()
        self.axes = (removed.sqrt()[:, None] * directions).float().contiguous()

    def inputs(self, x: Tensor) -> Tensor:
        """All of one length, or an odd answer would get the extreme rewards and win every query."""
        x = x - self.centre
        return functional.rms_norm(x - x @ self.axes.T @ self.axes, x.shape[-1:], eps=1e-12)

    def __call__(self, x: Tensor) -> Tensor:
        """[N, inputs] -> [heads, N]"""
        x = self.inputs(x).expand(len(self.weights[0]), -1, -1)
        for layer, (matrix, bias) in enumerate(zip(self.weights[::2], self.weights[1::2], strict=True)):
            x = torch.baddbmm(bias, x.relu() if layer else x, matrix)
        return x.squeeze(2)

    def margins(self, pairs: Tensor) -> Tensor:
        """[N, (chosen, rejected), inputs] -> [heads, N]"""
        chosen, rejected = self(pairs.flatten(0, 1)).unflatten(1, (-1, 2)).unbind(2)
        return chosen - rejected

    @torch.no_grad()
    def accuracy(self, pairs: Tensor) -> float:
        return wins(self.margins(pairs).mean(0)).mean().item()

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
        tensors = {"ensemble/centre": self.centre, "ensemble/axes": self.axes}
        for index, weight in enumerate(self.weights):
            parts = {"weight": weight, **self.optimizer.state.get(weight, {})}
            tensors |= {f"ensemble/{index}/{name}": part for name, part in parts.items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.centre, self.axes = tensors["ensemble/centre"], tensors["ensemble/axes"]
        for index, weight in enumerate(self.weights):
            prefix = f"ensemble/{index}/"
            parts = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            weight.copy_(parts.pop("weight"))
            self.optimizer.state[weight] = parts
