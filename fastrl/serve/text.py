"""Token ids as text, one token at a time or a few."""

import functools
import re
from collections.abc import Sequence

from transformers.convert_slow_tokenizer import bytes_to_unicode

from fastrl.models.loading import Tokenizer

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a", add_special_tokens=False)
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.text = functools.cache(self._text)

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)

    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens."""
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def continuation(self, ids: Sequence[int]) -> str:
        """As it reads after other text. At the start of one, SentencePiece drops a leading space."""
        return self.decode([*self._before, *ids])[self._skipped :]

    def bytes(self, token: int) -> bytes:
        """Those of consecutive tokens join into UTF-8, even where a token holds only part of a character."""
        if UNFINISHED not in (text := self.text(token)):
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if {*piece} <= _BYTE_OF.keys() else text.encode()

    def _text(self, token: int) -> str:
        return self.continuation([token])

    @functools.cached_property
    def _skipped(self) -> int:
        return len(self.decode(self._before))
