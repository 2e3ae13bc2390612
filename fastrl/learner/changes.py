"""Notices that someone else has changed a model's weights."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

SAMPLED = 61  # values of each weight
_INTEGERS = {2: torch.int16, 4: torch.int32}  # by size


class Changes:
    """torch records no change through `.data` or by a fused optimiser, so the trained values are read too."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._parameters = list(parameters)
        self.accept()

    def accept(self) -> None:
        """Takes the present weights as the known ones."""
        self._versions, self._sample, self._sums = self._read_versions(), self._read_sample(), self._add_up()

    def found(self, thoroughly: bool = False) -> bool:
        """Some values of each weight show a step of any optimiser. `thoroughly` reads them all."""
        if self._versions != self._read_versions() or self._sample != self._read_sample():
            return True
        return thoroughly and self._sums != self._add_up()

    def _read_versions(self) -> list[int]:
        return [p._version for p in self._parameters]

    def _read_sample(self) -> bytes:
        return _joined([bits.flatten()[:: bits.numel() // SAMPLED + 1] for bits in self._bits()])

    def _add_up(self) -> bytes:
        return _joined([bits.sum(dtype=torch.int32)[None] for bits in self._bits()])

    def _bits(self) -> list[Tensor]:
        trained = (p for p in self._parameters if p.requires_grad and p.itemsize in _INTEGERS)
        return [p.view(_INTEGERS[p.itemsize]) for p in trained if not p.is_meta]


def _joined(parts: list[Tensor]) -> bytes:
    return torch.cat(parts).cpu().numpy().tobytes() if parts else b""
