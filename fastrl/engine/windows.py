"""The pages of sliding-window layers. A sample holds only those that its next token can see."""

from array import array

from fastrl.engine.pages import Key, Pages, length_of, pages_for
from fastrl.engine.plan import Plan
from fastrl.engine.requests import Sample
from fastrl.reference.paged import PAGE_SIZE


def pages_per_window(window: int) -> int:
    """The most pages that one token reads."""
    return pages_for(window - 1) + 1


class Windows:
    """They are known by the same keys as the other layers' pages, and stay known while idle."""

    def __init__(self, pages: int, window: int) -> None:
        self.pages, self.window = Pages(pages), window

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) // PAGE_SIZE

    def _visible(self, keys: list[Key]) -> list[Key]:
        return keys[self._first_visible(length_of(keys)) :]

    def can_resume(self, keys: list[Key]) -> bool:
        return keys[-1] in self.pages and all(key in self.pages for key in self._visible(keys))

    def admits(self, keys: list[Key], fresh: int, batch: int) -> bool:
        idle = sum(self.pages[key] not in self.pages.holders for key in self._visible(keys))
        return self.pages.available >= min(fresh, pages_per_window(self.window)) + idle + batch

    def resume(self, sample: Sample, keys: list[Key]) -> None:
        known = self.pages.adopt(self._visible(keys))
        sample.window_start = len(keys) - len(known)
        sample.window_pages = array("i", [0] * sample.window_start + known)

    def make_writable(self, sample: Sample, plan: Plan) -> bool:
        """Gives the sample's next token a page of its own, if there is one."""
        self._free_out_of_window(sample)
        index = sample.computed // PAGE_SIZE
        return self.pages.make_writable(sample.window_pages, index, plan.window_copies, sample.evict_early)

    def extend(self, sample: Sample, end: int, spare: int) -> int:
        """Takes pages for the tokens before `end` while more than `spare` remain. Returns how far they go."""
        self._free_out_of_window(sample)
        table = sample.window_pages
        while (reach := len(table) * PAGE_SIZE) < end and (
            reach == sample.computed or self.pages.available > spare
        ):
            table.append(self.pages.take(sample.evict_early))
        return min(end, reach)

    def _free_out_of_window(self, sample: Sample) -> None:
        first = self._first_visible(sample.computed)
        self.pages.release(sample.window_pages[sample.window_start : first])
        sample.window_start = first

    def fork(self, sample: Sample, fork: Sample) -> None:
        self.pages.share(sample.window_pages[sample.window_start :])
        fork.window_pages, fork.window_start = sample.window_pages[:], sample.window_start

    def release(self, sample: Sample) -> None:
        self.pages.release(sample.window_pages[sample.window_start :])
