"""The text of each token."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

BROKEN = "\ufffd"  # what a part of a character decodes to
LONGEST_PIECE = 32  # tokens; bytes that never make a character would otherwise join without end


def find_tokenizer(run: Path, model: str) -> Tokenizer | None:
    """Takes it from the run, or else from the model that the run names. Nothing is downloaded."""
    for folder in (run / "model", run / "start", Path(os.path.expanduser(model))):
        with contextlib.suppress(Exception):  # tokenizers raises nothing narrower
            return Tokenizer.from_file(str(folder / "tokenizer.json"))
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(Exception):
        if isinstance(file := try_to_load_from_cache(model, "tokenizer.json"), str):
            return Tokenizer.from_file(file)
    return None


class Pieces:
    """A piece is a token, or the few tokens that share a character. The page stores each once."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.table: list[tuple[str, tuple[int, ...], bool]] = []  # text, ids, and whether it is no plain text
        self._places: dict[tuple[int, ...], int] = {}
        self._texts: dict[tuple[int, ...], str] = {}
        if tokenizer:
            tokenizer.no_padding()
            self._special = {
                id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special
            }
            # Some decoders drop the space that a text begins with, so each piece is decoded after a letter.
            self._lead = tokenizer.encode("a", add_special_tokens=False).ids
            self._lead_length = len(tokenizer.decode(self._lead, skip_special_tokens=False))

    def of(self, ids: Sequence[int]) -> list[int]:
        """Places in `table`."""
        pieces: list[tuple[int, ...]] = []
        for token in ids:
            unfinished = (
                pieces and len(pieces[-1]) < LONGEST_PIECE and self._text(pieces[-1]).endswith(BROKEN)
            )
            if unfinished and self._text((token,)).startswith(BROKEN):
                pieces[-1] += (token,)
            else:
                pieces.append((token,))
        return [self._place(piece) for piece in pieces]

    def _place(self, piece: tuple[int, ...]) -> int:
        if piece not in self._places:
            text, self._places[piece] = self._text(piece), len(self.table)
            self.table.append((text or str(piece[0]), piece, not text or piece[0] in self._special))
        return self._places[piece]

    def _text(self, piece: tuple[int, ...]) -> str:
        """Empty if it is not known."""
        if self.tokenizer is None or not 0 <= piece[0] < 2**32:
            return ""
        if piece not in self._texts:
            text = self.tokenizer.decode([*self._lead, *piece], skip_special_tokens=False)
            self._texts[piece] = text[self._lead_length :]
        return self._texts[piece]
