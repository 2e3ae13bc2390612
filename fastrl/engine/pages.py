"""Who holds which page of the cache, and which prefixes are in it. Integers only."""

import itertools
from collections import OrderedDict

from fastrl.reference.paged import PAGE_SIZE

Key = tuple[int, tuple[int, ...]]  # the name of the prefix before a page, and the page's tokens


class Pages:
    """A full page is found again by its tokens and those before it, until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: dict[int, int] = {}
        self._untouched = 0  # pages from here on have never been used, so the system has not backed them
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # held by none but still known, oldest first
        self._known: dict[Key, tuple[int, int]] = {}  # -> (page, name of the prefix that it ends)
        self._key_of: dict[int, Key] = {}
        self._names = itertools.count(1)

    @property
    def available(self) -> int:
        return self.count - len(self.holders)

    def take(self) -> int:
        """A page for one holder to write. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.count and len(self._idle) <= self.count // 4:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._known[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, prefix: int, tokens: list[int]) -> int:
        """Makes a full page known, and returns the name of the prefix that it ends."""
        key = (prefix, tuple(tokens))
        if key not in self._known:
            self._known[key] = (page, next(self._names))
            self._key_of[page] = key
        return self._known[key][1]

    def find(self, tokens: list[int]) -> tuple[list[int], int]:
        """The known pages that all but the last of `tokens` begin with, and their prefix's name."""
        pages, prefix = [], 0
        for start in range(0, len(tokens) - PAGE_SIZE, PAGE_SIZE):
            found = self._known.get((prefix, tuple(tokens[start : start + PAGE_SIZE])))
            if found is None:
                break
            pages.append(found[0])
            prefix = found[1]
        return pages, prefix
