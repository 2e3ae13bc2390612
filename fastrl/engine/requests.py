"""What is asked of the engine, and what comes back."""

import hashlib
import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from fastrl.engine.pages import Key
from fastrl.ops import checks as check

MOST_TOP_LOGPROBS = 1024
TopLogprobs = dict[int, float]  # by token id, the likeliest first


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample. Of a model's generation config, only the end tokens are used.

    `temperature` (0 is greedy), `top_k`, `top_p` and `min_p` apply in that order, as in `ops.sample`. Each
    prompt gets `n` samples. One ends after `max_tokens`, at the end of the context, at a `stop` string (even
    inside a token), at one of `stop_token_ids`, or at an end token unless `ignore_eos` is set.
    """

    n: int = 1
    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """The same seed and prompt give the same samples, so vary it between steps. None takes one from torch."""
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    """This many of the likeliest tokens are reported at each position, up to 1,024."""
    allowed_token_ids: Sequence[int] | None = None
    """Only these ids are drawn. This filter comes before the others."""

    def __post_init__(self) -> None:
        for name in ("n", "max_tokens", "top_k", "seed", "top_logprobs"):
            value = getattr(self, name)
            if not isinstance(value, Integral) and (name, value) != ("seed", None):
                raise TypeError(f"{name} must be an integer, not {value!r}")
        check.number("n", self.n, 1, 1 << 20)
        check.number("max_tokens", self.max_tokens, 1)
        for name, limits in check.SAMPLING_LIMITS.items():
            check.number(name, getattr(self, name), *limits)
        stop = _several(self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}")
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", _ids("stop_token_ids", self.stop_token_ids))
        check.number("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS)
        if self.allowed_token_ids is not None:
            if not (allowed := _ids("allowed_token_ids", self.allowed_token_ids)):
                raise ValueError("allowed_token_ids must hold at least one id, or be None")
            object.__setattr__(self, "allowed_token_ids", tuple(sorted(set(allowed))))


def _ids(name: str, value: Any) -> tuple[int, ...]:
    ids = _several(value)
    if not all(isinstance(token, Integral) for token in ids):
        raise TypeError(f"{name} must hold integers, not {value!r:.80}")
    return ids


def _several(value: Any) -> tuple[Any, ...]:
    """None, one value or many, as a tuple."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


@dataclass(frozen=True)
class Completion:
    """One sample of a prompt."""

    token_ids: list[int]
    """These are all the tokens drawn, with the one that stopped it. Train on them, and not on `text`."""
    logprobs: list[float]
    """Each token's log-prob is taken at the temperature (1 if greedy), before any filter."""
    text: str
    """The text ends before the stop token or string, and has no special tokens."""
    finish_reason: str
    """It is `stop` or `length`."""
    prompt_token_ids: list[int] = field(repr=False)
    top_logprobs: list[TopLogprobs] = field(default_factory=list, repr=False)
    """If they were asked for, each token has `{id: log-prob}`, with the likeliest first."""
    routing: np.ndarray | None = field(default=None, repr=False, compare=False)
    """In a mixture of experts, each token but the last used these: int16 [tokens, expert layers, top k]."""


@dataclass(eq=False, slots=True)
class Sample:
    """One completion in the making. It is as long as its `logprobs`."""

    request: int
    index: int
    params: SamplingParams
    seed: int
    tokens: list[int]  # the prompt, then what has been drawn or given
    limit: int  # on len(tokens)
    evict_early: bool = False  # no episode waits between turns, so idle pages are worth less than memory
    given: int = 0  # how many of `tokens` are a continuation to score; then nothing is drawn
    end_tokens: frozenset[int] = frozenset()
    may_stop: Mapping[int, bool] | None = None  # whether a token can complete one of its stop strings
    prompt_length: int = field(init=False)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    completion: Completion | None = None
    settings: bytes = field(init=False)  # as the sampling kernel reads them, and then the seed
    plain: bool = field(init=False)  # whether that kernel's draw is all that it needs

    # The scheduler's part. Samples of one prompt wait in `forks` while the first computes that prompt.
    forks: list["Sample"] = field(default_factory=list)
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0  # tokens whose keys and values are in the cache, or on their way there
    keys: list[Key] = field(default_factory=list)  # of the full pages that the cache knows by their tokens
    prefix: int = 0  # the cache's name for those
    window_pages: "array[int]" = field(default_factory=lambda: array("i"))  # for sliding-window layers
    window_start: int = 0  # the window pages before this one have been freed
    state: int = 0  # its slot for recurrent layers
    snapshot: int = 0  # after so many tokens, that state is worth keeping
    forked: bool = False  # its last page and its state may still be shared
    draw: int = 0  # its place among the draws of the latest step

    def __post_init__(self) -> None:
        params, self.prompt_length = self.params, len(self.tokens) - self.given
        filters = (params.temperature, min(params.top_k, 1 << 31), params.top_p, params.min_p)
        self.settings = array("f", filters).tobytes() + struct.pack("q", self.seed)
        self.plain = not (self.given or params.top_logprobs or params.allowed_token_ids)

    @property
    def length(self) -> int:
        """The tokens that the next draw follows."""
        return self.prompt_length + len(self.logprobs)

    def so_far(self, text: str, finish_reason: str) -> Completion:
        prompt, drawn = self.tokens[: self.prompt_length], self.tokens[self.prompt_length : self.length]
        return Completion(drawn, self.logprobs[:], text, finish_reason, prompt, self.top_logprobs[:])

    def rewind(self, draws: int) -> None:
        """Takes back all but the first `draws` draws."""
        del self.logprobs[draws:], self.top_logprobs[draws:]
        del self.tokens[self.prompt_length + (self.given or draws) :]
        self.completion = None


Draw = tuple[Sample, int, float, TopLogprobs | None]  # with the token drawn for it and its log-probability
Reading = Callable[[], Iterable[Draw]]  # waits for a step that has been started


def stream_seeds(seed: int, prompt: list[int], first: int, count: int) -> list[int]:
    """The random streams of samples `first` onward. They depend on nothing else that is in the batch."""
    digest = hashlib.blake2b(repr((int(seed), prompt)).encode(), digest_size=8).digest()
    base = int.from_bytes(digest, "little") >> 2  # leaves room to count up within 63 bits
    return [base + first + i for i in range(count)]
