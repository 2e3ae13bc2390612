"""Who holds which page of the cache, and which prefixes are in it. Integers only."""

import itertools
from collections import OrderedDict

from fastrl.reference.paged import PAGE_SIZE

Key = tuple[int, tuple[int, ...]]  # the name of the prefix before a page, and the page's tokens


class Pages:
    """A page is found again by its tokens and those before it, until its memory is needed.

    A full page is shared. A part-filled one is known only while idle: whoever finds it takes it over.
    """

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

    def take(self, thrifty: bool = False) -> int:
        """A page for one holder to write. One must be available.

        A `thrifty` holder evicts once a quarter of the cache is idle, rather than touch more memory.
        """
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.count and not (thrifty and len(self._idle) > self.count // 4):
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self.forget(page)
        self.holders[page] = 1
        return page

    def forget(self, page: int) -> None:
        """Makes a known page unknown, so that it may be written."""
        del self._known[self._key_of.pop(page)]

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
        """Makes a page known, and returns the name of the prefix that it ends."""
        key = (prefix, tuple(tokens))
        if key not in self._known:
            self._known[key] = (page, next(self._names))
            self._key_of[page] = key
        return self._known[key][1]

    def find(self, tokens: list[int]) -> tuple[list[int], int, int]:
        """The known pages that all but the last of `tokens` begin with, how many tokens they hold, and the
        name of the prefix that the full ones make."""
        pages, prefix, start = list[int](), 0, 0
        while True:
            for end in range(min(start + PAGE_SIZE, len(tokens) - 1), start, -1):
                if found := self._known.get((prefix, tuple(tokens[start:end]))):
                    break
            else:
                return pages, start, prefix
            pages.append(found[0])
            if end % PAGE_SIZE:
                return pages, end, prefix
            prefix, start = found[1], end
