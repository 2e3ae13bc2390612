"""What is asked of the engine, and what comes back."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from fastrl.ops import _checks as check
from fastrl.ops._sample import LIMITS


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    n: int = 1
    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None takes one from torch's global generator
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name in ("n", "max_tokens", "top_k", "seed"):
            value = getattr(self, name)
            if not isinstance(value, Integral) and (name, value) != ("seed", None):
                raise TypeError(f"{name} must be an integer, not {value!r}")
        check.number("n", self.n, 1, 1 << 20)
        check.number("max_tokens", self.max_tokens, 1)
        for name, limits in LIMITS.items():
            check.number(name, getattr(self, name), *limits)
        stop = _several(self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}")
        stop_token_ids = _several(self.stop_token_ids)
        if not all(isinstance(token, Integral) for token in stop_token_ids):
            raise TypeError(f"stop_token_ids must hold integers, not {self.stop_token_ids!r}")
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", stop_token_ids)


def _several(value: Any) -> tuple[Any, ...]:
    """None, one value or many, as a tuple."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the token that stopped it
    logprobs: list[float]  # under the tempered distribution, before top-k, top-p and min-p
    text: str  # without the stop token or string
    finish_reason: str  # "stop" or "length"
    prompt_token_ids: list[int] = field(repr=False)


@dataclass(eq=False)
class Sample:
    """One completion in the making."""

    request: int
    index: int
    params: SamplingParams
    seed: int
    tokens: list[int]  # the prompt, then what has been drawn
    limit: int  # on len(tokens)
    thrifty: bool = False  # no episode waits between turns, so idle pages are worth less than memory
    prompt_length: int = field(init=False)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None

    # The scheduler's part. Samples of one prompt wait in `forks` while the first computes that prompt.
    forks: list["Sample"] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in the cache
    prefix: int = 0  # the cache's name for the full pages among them

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def rewind(self, length: int) -> None:
        """Takes back what was drawn after the first `length` tokens."""
        del self.tokens[length:], self.logprobs[length - self.prompt_length :]
        self.completion = None

    @property
    def settings(self) -> tuple[float, float, float, float]:
        params = self.params
        return params.temperature, params.top_k, params.top_p, params.min_p


Draw = tuple[Sample, int, float]  # the token drawn for it, and that token's log-probability


def stream_seeds(seed: int, prompt: list[int], first: int, count: int) -> list[int]:
    """The random streams of samples `first` onward. They depend on nothing else that is in the batch."""
    digest = hashlib.blake2b(repr((int(seed), prompt)).encode(), digest_size=8).digest()
    base = int.from_bytes(digest, "little") >> 2  # leaves room to count up within 63 bits
    return [base + first + i for i in range(count)]
