"""BM25 search over a local corpus."""

import contextlib
import math
import os
import re
import textwrap
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fastrl.data.tables import read_table, read_text
from fastrl.envs.tools.tool import Tool, tool

K1, B = 1.5, 0.75
TEXT_FILES = (".txt", ".md", ".rst")
DATA_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_COLUMNS = ("text", "contents", "content", "passage", "document", "body")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


class Search:
    """The tool `search(query)`, over some texts, a folder or a file. It gives the best `k` passages."""

    def __init__(
        self, corpus: Iterable[str] | str | os.PathLike[str], *, k: int = 3, passage_chars: int = 600
    ) -> None:
        if k < 1 or passage_chars < 1:
            raise ValueError("Search: k and passage_chars must be at least 1")
        if isinstance(corpus, str | os.PathLike):
            where, documents = str(corpus), _read(Path(corpus).expanduser())
        else:
            where, documents = "the corpus", (("", text) for text in corpus)
        self._k = k
        self._passages: list[str] = []
        postings: dict[str, array[int]] = defaultdict(lambda: array("i"))  # passage, count, passage, ...
        lengths = []
        for passage in _passages(documents, passage_chars):
            counts = Counter(_words(passage))
            for word, count in counts.items():
                postings[word].extend((len(self._passages), count))
            self._passages.append(passage)
            lengths.append(counts.total())
        if not postings:
            raise ValueError(f"search: {where} holds no text")
        self._postings = dict(postings)
        self._saturation = K1 * (1 - B + B * np.array(lengths) / np.mean(lengths))
        self._tool = tool(self._search, name="search")

    def episode(self) -> contextlib.AbstractContextManager[list[Tool]]:
        return contextlib.nullcontext([self._tool])

    def _search(self, query: str) -> str:
        """Search the documents by keywords and return the passages that match best."""
        scores = np.zeros(len(self._passages))
        for word in sorted(self._postings.keys() & _words(query)):
            found, counts = np.frombuffer(self._postings[word], np.intc).reshape(-1, 2).T
            rarity = math.log(1 + (len(scores) - len(found) + 0.5) / (len(found) + 0.5))
            scores[found] += rarity * counts * (K1 + 1) / (counts + self._saturation[found])
        matches = np.flatnonzero(scores)
        best = matches[np.argsort(-scores[matches], kind="stable")[: self._k]]
        return "\n".join(f"[{n}] {self._passages[i]}" for n, i in enumerate(best, 1)) or "No results."


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _passages(documents: Iterable[tuple[str, str]], size: int) -> Iterator[str]:
    for title, text in documents:
        if not isinstance(text, str):
            raise ValueError(f"search: a document must be a string, not {text!r:.60}")
        text = " ".join(text.split())
        for part in textwrap.wrap(text, size, break_on_hyphens=False) if len(text) > size else [text]:
            if part:
                yield f"{title}: {part}" if title else part


def _read(path: Path) -> Iterator[tuple[str, str]]:
    """The title and text of each document."""
    if not path.exists():
        raise ValueError(f"search: there is no file or folder {path}")
    if not path.is_dir():
        yield from _read_file(path, path.name)
        return
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path)
        hidden = any(part.startswith(".") for part in name.parts)
        if file.suffix.lower() in TEXT_FILES + DATA_FILES and file.is_file() and not hidden:
            yield from _read_file(file, name.as_posix())


def _read_file(path: Path, name: str) -> Iterator[tuple[str, str]]:
    if path.suffix.lower() in TEXT_FILES:
        yield name, read_text(path, name)
        return
    table = read_table(path, lambda heading: heading.lower() in (*TEXT_COLUMNS, "title"))
    columns = {column.lower(): column for column in table.columns}
    chosen = [columns[known] for known in TEXT_COLUMNS if known in columns][:1]
    title = columns.pop("title", "")
    for _, row in table.rows:
        cells = (row.get(column) for column in chosen or columns.values())
        yield str(row.get(title) or ""), " ".join(str(cell) for cell in cells if cell is not None)
