"""How sparse the changes between checkpoints are, and how much they overlap."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl.methods.continual.weights import Source, Weights

TOLERANCES = (0.0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3)
SHARES = (0.01, 0.1)
# Sizes are binned by the leading bits of their float32, to one part in 4096, so that none need be kept.
DROPPED_BITS = 11


def analyse_updates(
    updates: Mapping[str, tuple[Source, Source]],
    tolerances: Sequence[float] = TOLERANCES,
    top: float = 0.1,
    exclude: Sequence[str] = (),
) -> dict[str, Any]:
    """Each update is named, and goes from one checkpoint to another. `fastrl updates` prints the result.

    `top` is the share of the weights in the equal-sized masks whose overlap is measured. A tensor is
    skipped if its name holds any of `exclude`.
    """
    if not updates:
        raise ValueError("there are no updates to analyse")
    if not len(tolerances) or not all(0 <= tolerance < math.inf for tolerance in tolerances):
        raise ValueError(f"tolerances must be finite numbers of at least 0, not {tolerances!r:.80}")
    if not 0 < top <= 1:
        raise ValueError(f"top must be a share above 0 and at most 1, not {top!r}")
    ends = {name: (Weights(before), Weights(after)) for name, (before, after) in updates.items()}
    stored = [weights.names for pair in ends.values() for weights in pair]
    names = sorted(set.intersection(*stored), key=_naturally)
    if not names:
        raise ValueError("these checkpoints have no tensor in common, so they are not of one model")
    parts = [exclude] if isinstance(exclude, str) else exclude
    if not (names := [name for name in names if not any(part in name for part in parts)]):
        raise ValueError(f"excluding {', '.join(parts)} leaves no tensor")
    tallies = {update: _Tally(*pair, names, tolerances) for update, pair in ends.items()}
    return {
        "tolerances": [*map(float, tolerances)],
        "top": top,
        "skipped": sorted(set.union(*stored) - set(names)),
        "updates": {update: tally.summary() for update, tally in tallies.items()},
        "overlaps": _overlaps(tallies, names, tolerances, top) if len(tallies) > 1 else [],
    }


class _Tally:
    """What one pass over an update finds."""

    def __init__(
        self, before: Weights, after: Weights, names: Sequence[str], tolerances: Sequence[float]
    ) -> None:
        self.before, self.after = before, after
        self.counts, self.squares = torch.zeros(2, 1 << (31 - DROPPED_BITS), dtype=torch.float64)
        # The number of weights, the squared norm, and how many changed by more than each tolerance.
        self.layers: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2 + 2 * len(tolerances)).double())
        for name in names:
            old, new = self.read(name)
            size, rounded = (new - old).abs(), (new.bfloat16().float() - old.bfloat16().float()).abs()
            if not size.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity in {before.source} or {after.source}")
            squares, bins = size.double().square(), _bins(size)
            self.counts.index_add_(0, bins, self.counts.new_ones(1).expand(len(bins)))
            self.squares.index_add_(0, bins, squares)
            changed = [(x > tolerance).sum().item() for x in (size, rounded) for tolerance in tolerances]
            self.layers[_layer(name)] += squares.new_tensor([len(size), squares.sum().item(), *changed])

    def read(self, name: str) -> tuple[Tensor, Tensor]:
        old, new = self.before[name], self.after[name]
        if old.shape != new.shape:
            raise ValueError(
                f"{name} is {list(old.shape)} in {self.before.source}, "
                f"but {list(new.shape)} in {self.after.source}"
            )
        return old.flatten(), new.flatten()

    def cut(self, share: float) -> int:
        """Returns the bin in which the largest `share` of the changes ends."""
        from_the_top = self.counts.flip(0).cumsum(0)
        return len(self.counts) - 1 - int(torch.searchsorted(from_the_top, share * from_the_top[-1]))

    def concentration(self, share: float) -> float | None:
        cut, total = self.cut(share), self.squares.sum()
        inside = (share * self.counts.sum() - self.counts[cut + 1 :].sum()) / self.counts[cut]
        return float((self.squares[cut + 1 :].sum() + inside * self.squares[cut]) / total) if total else None

    def summary(self) -> dict[str, Any]:
        return {
            **_figures(torch.stack(list(self.layers.values())).sum(0)),
            "concentration": {f"{share:.0%}": self.concentration(share) for share in SHARES},
            "layers": {layer: _figures(sums) for layer, sums in self.layers.items()},
        }


def _figures(sums: Tensor) -> dict[str, Any]:
    exact, rounded = (1 - sums[2:] / sums[0].clamp(min=1)).view(2, -1).tolist()
    return {"weights": int(sums[0]), "norm": sums[1].sqrt().item(), "sparsity": exact, "bfloat16": rounded}


def _overlaps(
    tallies: Mapping[str, _Tally], names: Sequence[str], tolerances: Sequence[float], top: float
) -> list[dict[str, Any]]:
    cuts = {update: tally.cut(top) for update, tally in tallies.items()}
    pairs = list(itertools.combinations(tallies, 2))
    # For each mask: the weights in the first update's, in the second's, and in both.
    counts, weights = torch.zeros(len(pairs), len(tolerances) + 1, 3, dtype=torch.int64), 0
    for name in names:
        masks = {}
        for update, tally in tallies.items():
            size = torch.sub(*tally.read(name)).abs()
            largest = (_bins(size) >= cuts[update]) & (size > 0)
            masks[update] = torch.stack([largest, *(size > tolerance for tolerance in tolerances)])
        if len({mask.shape for mask in masks.values()}) > 1:
            raise ValueError(f"{name} differs in size between the updates, so they are not of one model")
        weights += len(size)
        for row, (a, b) in enumerate(pairs):
            counts[row] += torch.stack([masks[a].sum(1), masks[b].sum(1), (masks[a] & masks[b]).sum(1)], 1)
    overlaps = []
    for pair, rows in zip(pairs, counts.tolist(), strict=True):
        by_size, *by_tolerance = (_jaccard(*(count / weights for count in row)) for row in rows)
        overlaps.append({"between": list(pair), "top": by_size, "changed": by_tolerance})
    return overlaps


def _jaccard(p: float, q: float, both: float) -> dict[str, float | None]:
    if not p + q:
        return {"jaccard": None, "chance": None}
    return {"jaccard": both / (p + q - both), "chance": p * q / (p + q - p * q)}


def _bins(size: Tensor) -> Tensor:
    return (size.view(torch.int32) >> DROPPED_BITS).long()


def _layer(name: str) -> str:
    """ "layers.3" for all that is in it, and any other tensor's own module."""
    numbered = re.match(r"(.*?\b\d+)\.", name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
