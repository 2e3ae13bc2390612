"""What one step computes, as the scheduler tells it to a runner."""

from dataclasses import dataclass, field

from fastrl.engine.requests import Sample

Copies = list[tuple[int, int]]  # (from, to), made in this order before anything else


@dataclass
class Plan:
    """A row for each token to compute: one for each decoding sample, and then those of the spans."""

    copies: Copies = field(default_factory=list)
    window_copies: Copies = field(default_factory=list)
    state_copies: Copies = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # ~i stands for draw i of the step before
    positions: list[int] = field(default_factory=list)
    decoding: list[Sample] = field(default_factory=list)  # each is drawn for from its own row
    spans: list[tuple[Sample, int]] = field(default_factory=list)  # with their numbers of rows
    span_draws: list[tuple[Sample, int]] = field(default_factory=list)  # from this row
    # After so many rows of its span, a sample's state is also written to this slot.
    snapshots: dict[Sample, tuple[int, int]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def draws(self) -> list[Sample]:
        return self.decoding + [sample for sample, _ in self.span_draws]
