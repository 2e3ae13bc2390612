"""Who holds which page of the cache, and which prefixes are in it. Integers only."""

import itertools
from collections import OrderedDict
from collections.abc import MutableSequence, Sequence

from fastrl.reference.paged import PAGE_SIZE

Key = tuple[int, tuple[int, ...]]  # the name of the prefix before a page, and the page's tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def length_of(keys: list[Key]) -> int:
    """How many tokens these pages of one sequence hold."""
    return (len(keys) - 1) * PAGE_SIZE + len(keys[-1][1]) if keys else 0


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

    def __contains__(self, key: Key) -> bool:
        return key in self._known

    def __getitem__(self, key: Key) -> int:
        return self._known[key][0]

    def name(self, key: Key) -> int:
        """The name of the prefix that this page ends."""
        return self._known[key][1]

    def knows(self, page: int) -> bool:
        return page in self._key_of

    def take(self, evict_early: bool = False) -> int:
        """A page for one holder to write. One must be available.

        With `evict_early` it evicts once a quarter of the cache is idle, rather than touch more memory.
        """
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.count and not (evict_early and len(self._idle) > self.count // 4):
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self.forget(page)
        self.holders[page] = 1
        return page

    def forget(self, page: int) -> None:
        """Makes a page unknown, so that it may be written."""
        if page in self._key_of:
            del self._known[self._key_of.pop(page)]

    def adopt(self, keys: Sequence[Key]) -> list[int]:
        """Holds these known pages, and takes over a part-filled one at their end."""
        pages = [self[key] for key in keys]
        self.share(pages)
        if keys and len(keys[-1][1]) < PAGE_SIZE:
            self.forget(pages[-1])
        return pages

    def make_writable(
        self, table: MutableSequence[int], index: int, copies: list[tuple[int, int]], evict_early: bool
    ) -> bool:
        """Sees to it that `table[index]` is a page that no one else holds. False if none is available."""
        if index < len(table) and self.holders[table[index]] == 1:
            return True
        if not self.available:
            return False
        page = self.take(evict_early)
        if index < len(table):  # the prompt's last page, part full and still shared
            copies.append((table[index], page))
            self.release([table.pop()])
        table.append(page)
        return True

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, key: Key) -> None:
        """Makes a page known, unless another already has this key."""
        if key not in self._known:
            self._known[key] = (page, next(self._names))
            self._key_of[page] = key

    def find(self, tokens: list[int]) -> list[Key]:
        """The keys of the known pages that all but the last of `tokens` begin with."""
        keys, prefix, start = list[Key](), 0, 0
        while True:
            for end in range(min(start + PAGE_SIZE, len(tokens) - 1), start, -1):
                if (key := (prefix, tuple(tokens[start:end]))) in self._known:
                    break
            else:
                return keys
            keys.append(key)
            if end % PAGE_SIZE:
                return keys
            prefix, start = self.name(key), end
