"""Where a sample ends, and what text it then has."""

from collections.abc import Sequence
from typing import Any

from fastrl.chat import ChatFormat
from fastrl.engine.requests import Completion, Sample, SamplingParams
from fastrl.models.loading import Tokenizer

_KEPT_SETS = 16  # of stop strings


class MayStop(dict[int, bool]):
    """Whether a token can be the one that completes a stop string. Only after those is a sample decoded."""

    def __init__(self, stop: Sequence[str], tokenizer: Tokenizer) -> None:
        self.stop, self.tokenizer = stop, tokenizer
        self._cleans_spaces = _cleans_spaces(tokenizer)

    def __missing__(self, token: int) -> bool:
        piece = self.tokenizer.decode([token])
        # It may be part of a character, or change the spaces before it.
        unsure = not piece or "\ufffd" in piece or self._cleans_spaces
        # A token that is decoded alone can lose the space that it begins with.
        self[token] = unsure or any(
            _may_end_in(stop, text) for stop in self.stop for text in (piece, f" {piece}")
        )
        return self[token]


def _cleans_spaces(tokenizer: Tokenizer) -> bool:
    """Many configs ask for it, but transformers does not do it for a BPE tokenizer."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    return " ." not in tokenizer.decode(tokenizer.encode("a .", add_special_tokens=False))


def _may_end_in(stop: str, piece: str) -> bool:
    return stop[-1] in piece and (
        stop in piece or any(stop.endswith(piece[:n]) for n in range(1, len(piece) + 1))
    )


class Stopping:
    def __init__(self, eos: Any) -> None:
        self._eos = frozenset(eos if isinstance(eos, list) else [eos]) - {None}
        self._may_stop: dict[tuple[str, ...], MayStop] = {}

    def rules(
        self, params: SamplingParams, tokenizer: Tokenizer | None, given: bool
    ) -> tuple[frozenset[int], MayStop | None]:
        """A sample's `end_tokens` and `may_stop`. A given continuation ends only where it ends."""
        if given:
            return frozenset(), None
        tokens, stop = frozenset(params.stop_token_ids), tuple(params.stop)
        if not params.ignore_eos:
            tokens = tokens.union(self._eos, () if tokenizer is None else ChatFormat.of(tokenizer).stop_ids)
        if stop and (stop not in self._may_stop or self._may_stop[stop].tokenizer is not tokenizer):
            if len(self._may_stop) >= _KEPT_SETS:
                del self._may_stop[next(iter(self._may_stop))]
            self._may_stop[stop] = MayStop(stop, tokenizer)
        return tokens, self._may_stop.get(stop)

    @staticmethod
    def completion(sample: Sample, tokenizer: Tokenizer | None) -> Completion | None:
        """None if the sample goes on."""
        drawn, stop = sample.tokens[sample.prompt_length :], sample.params.stop
        by_token, by_string = drawn[-1] in sample.end_tokens, stop and _ends_at_stop(drawn, stop, tokenizer)
        if not (by_token or by_string) and len(sample.tokens) < sample.limit:
            return None
        text = (
            ""
            if tokenizer is None
            else tokenizer.decode(drawn[: -1 if by_token else None], skip_special_tokens=True)
        )
        if by_string:
            text = text[: min((text.index(string) for string in stop if string in text), default=len(text))]
        return sample.so_far(text, "stop" if by_token or by_string else "length")


def _ends_at_stop(drawn: list[int], stop: Sequence[str], tokenizer: Tokenizer) -> bool:
    """Whether the last token completes a stop string, which may end inside that token."""
    reach = 2 + max(len(text.encode(errors="replace")) for text in stop)  # a token is at least a byte
    tail = tokenizer.decode(drawn[-reach:])
    return any(text in tail and text in tokenizer.decode(drawn) for text in stop)
