"""What a benchmark case is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

Outputs = Mapping[str, Any]  # tensors or nested lists, by a name that contenders have in common


@dataclass(frozen=True, kw_only=True)
class Settings:
    scratch: Path  # for converted models and workers' logs
    device: str = "cpu"
    smoke: bool = False  # tiny shapes and a tiny model: checks the suite, and measures nothing of use
    rounds: int | None = None  # None leaves it to each case
    model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"  # None is random weights of that shape
    trl_micro_batches: tuple[int, ...] = ()
    all_modes: bool = False  # of the generation peers, and not only the default
    without: tuple[str, ...] = ()  # contenders to skip


class Absent(Exception):
    """The contender is not installed, or does not exist on this device."""


class Skipped(Exception):
    """The contender was left out on purpose."""


class Runner(Protocol):
    def warm_up(self) -> Outputs:
        """Pays the one-time costs, and returns results to hold against the other contenders'."""

    def turn(self) -> float:
        """Does the case's work, and returns the seconds that it took."""

    def finish(self) -> int | None:
        """Frees everything, and returns the peak memory in bytes if it is known."""


@dataclass(frozen=True)
class Contender:
    name: str
    role: Literal["fastrl", "peer", "compiled", "limit"]
    start: Callable[[], Runner]
    tolerance: float = 1e-3  # on its outputs, as a share of the largest that is expected
    flops: float | None = None  # in the matrix products that it computes
    bytes: float | None = None  # that a limit moves


@dataclass(frozen=True)
class Case:
    description: str
    contenders: list[Contender]  # the others are compared with the first that runs
    rounds: int = 9
    patience: float = 4.0  # seconds of turns after which a rival sits out the other rounds
    notes: list[str] = field(default_factory=list)


def skip(reason: str) -> Callable[[], Runner]:
    def start() -> Runner:
        raise Skipped(reason)

    return start
